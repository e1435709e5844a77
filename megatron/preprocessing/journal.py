"""A job's progress, kept beside its unfinished outputs so that it can resume."""

import os
import shutil
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import xxhash
from pydantic import TypeAdapter, ValidationError

from megatron.data.files.token_file import TokenCounts, TokenWriter
from megatron.preprocessing.labelling import Remark
from megatron.preprocessing.reading import PlacedBlock, ReadPosition, TextCorpus
from megatron.preprocessing.remote import Status, status_of
from megatron.preprocessing.skips import WORK_FOLDER_ENDING
from megatron.storage.atomic import locked, replacing

JOURNAL_FILE = "journal.json"
SAVE_SECONDS = 30


class JournalEntry(NamedTuple):
    place: ReadPosition
    counts: tuple[TokenCounts, ...]
    """The totals of each output. `empty` has one for each output too."""
    empty: tuple[int, ...]
    bad: int = 0
    remarks: Mapping[str, Remark] = {}


_ENTRIES = TypeAdapter(list[tuple[str, JournalEntry]])


class Journal:
    """The progress at the last two blocks, and at the start of their file, which a user may fix.

    Earlier files must keep their names, sizes and times. The current one is read again, and
    compared by its content.
    """

    def __init__(self, folder: Path, corpus: TextCorpus, settings: int, outputs: int) -> None:
        """Start with no progress. `settings` is a hash of all that decides the tokens."""
        self.path = folder / JOURNAL_FILE
        self._corpus = corpus
        statuses = list(map(status_of, corpus.paths))
        self._has_pipes = not all(status.is_regular for status in statuses)
        self._stamps = list(_stamps(corpus, statuses, settings))
        self.latest = JournalEntry(ReadPosition(), (TokenCounts(),) * outputs, (0,) * outputs)
        self._file_start = self._previous = self.latest
        self._saver: Future[None] = Future()

    def resume(self, is_on_disk: Callable[[JournalEntry], bool]) -> Iterator[PlacedBlock]:
        """Move `latest` to the furthest progress that still holds; give the blocks after it."""
        usable = [progress for progress in self._load() if is_on_disk(progress)]
        for progress in reversed(usable):
            place = progress.place
            blocks = self._corpus.blocks(place.file)
            reached = ReadPosition(place.file)
            for reached, _ in islice(blocks, place.blocks):  # noqa: B007
                pass
            if reached._replace(bytes_read=place.bytes_read) == place:
                self._file_start, self._previous, self.latest = usable[0], progress, progress
                return blocks
        return self._corpus.blocks()

    def advance(self, progress: JournalEntry, first_file: int) -> None:
        """Record progress over blocks, of which the first is in `first_file`."""
        if self._saver.done():
            self._saver.result()  # the disk's error
        if first_file != self.latest.place.file:
            start = ReadPosition(first_file)
            self._file_start = self.latest = self.latest._replace(place=start)
        self._previous, self.latest = self.latest, progress

    @contextmanager
    def saving(self, writers: Sequence[TokenWriter]) -> Iterator[None]:
        """Save periodically and at the end, in a thread, so that no core waits for a disk."""
        started, done = time.monotonic(), threading.Event()

        def keep_saving() -> None:
            while not done.wait(min(0.2 + (time.monotonic() - started) / 10, SAVE_SECONDS)):
                self.save(writers)
            self.save(writers)

        with ThreadPoolExecutor(1) as thread:
            self._saver = thread.submit(keep_saving)
            try:
                yield
            finally:
                done.set()
        self._saver.result()

    def save(self, writers: Sequence[TokenWriter] = ()) -> None:
        kept = (self._file_start, self._previous, self.latest)
        for writer in writers:
            writer.sync()
        if not any(counts.documents for counts in kept[-1].counts):
            self.path.unlink(missing_ok=True)
            return
        entries = [(self._digest(progress), progress) for progress in kept]
        with replacing(self.path) as scratch:
            scratch.write_bytes(_ENTRIES.dump_json(entries))

    def _load(self) -> list[JournalEntry]:
        if self._has_pipes:  # they cannot be read a second time
            return []
        try:
            entries = _ENTRIES.validate_json(self.path.read_bytes())
        except (FileNotFoundError, ValidationError):
            return []
        return [progress for digest, progress in entries if digest == self._digest(progress)]

    def _digest(self, progress: JournalEntry) -> str:
        """A hash of the progress and of all that it depends on."""
        file, corpus = progress.place.file, self._corpus
        skip_options = (bool(corpus.skip), corpus.max_line_mib) if progress.bad else None
        facts = (progress, self._stamps[file : file + 1], skip_options)
        return xxhash.xxh3_64_hexdigest(repr(facts).encode())


def _stamps(corpus: TextCorpus, statuses: Sequence[Status], settings: int) -> Iterator[int]:
    """For each file, and for the end, a hash of the settings and of the files before."""
    yield (stamp := settings)
    folder = Path.cwd()
    for path, status in zip(corpus.paths, statuses, strict=True):
        root = "" if path.is_absolute() else folder
        facts = f"{root}\0{path}\0{status.size}\0{status.version}\0{corpus.format_of(path)}"
        yield (stamp := xxhash.xxh3_64_intdigest(os.fsencode(facts), stamp))


@contextmanager
def work_folder(output_prefix: str) -> Iterator[Path]:
    """Lock a job's work folder. It stays behind only if it holds a failed job's progress."""
    folder, is_done = Path(output_prefix + WORK_FOLDER_ENDING), False
    try:
        with locked(folder, output_prefix):
            try:
                yield folder
                (folder / JOURNAL_FILE).unlink(missing_ok=True)
            finally:
                is_done = not (folder / JOURNAL_FILE).exists()
    finally:
        if is_done:  # only now, since NFS cannot remove the folder of an open file
            shutil.rmtree(folder, ignore_errors=True)
