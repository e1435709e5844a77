"""The progress bar and the closing summary of a preprocessing job."""

import sys
import time
from collections.abc import Mapping
from itertools import accumulate

from tqdm import tqdm

from megatron.preprocessing.journal import JournalEntry
from megatron.preprocessing.labelling import Remark
from megatron.preprocessing.preprocess import PreprocessingJob, add_skips, preprocess

SHOWN_ERRORS = 20
LOG_SECONDS = 60


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


class SkippedErrors:
    """A counter of skipped errors, which prints the first few."""

    def __init__(self) -> None:
        self.count = 0

    def __call__(self, message: str) -> None:
        self.count += 1
        if self.count <= SHOWN_ERRORS:
            say(f"skipped: {message}")
        elif self.count == SHOWN_ERRORS + 1:
            say("further errors are only counted")


def print_remarks(remarks: Mapping[str, Remark]) -> None:
    for text, remark in remarks.items():
        print(f"{remark.examples:,} {text}; the first is {remark.first_place}")


def run_job(
    job: PreprocessingJob, total_documents: int | None = None, log_interval: int = 1
) -> None:
    """Run a job under a progress bar, which counts input bytes unless given `total_documents`."""
    started = time.monotonic()
    starts = list(accumulate((path.stat().st_size for path in job.corpus.paths), initial=0))
    pause = 0.1 if sys.stderr.isatty() else LOG_SECONDS
    shown_documents = 0

    def show(progress: JournalEntry) -> None:
        nonlocal shown_documents
        counts, place = progress.counts[0], progress.place
        if counts.documents < shown_documents + log_interval:
            return
        done = counts.documents if total_documents else starts[place.file] + place.bytes_read
        if not shown_documents:  # what an earlier run did must not count as speed
            bar.n = bar.initial = bar.last_print_n = done
        shown_documents = counts.documents
        bar.set_postfix_str(f"{counts.documents:,} documents, {counts.tokens:,} tokens", False)
        bar.update(done - bar.n)

    with tqdm(
        total=total_documents or starts[-1] or None,
        unit=" documents" if total_documents else "B",
        unit_scale=True,
        mininterval=pause,
        maxinterval=2 * pause + 10,
        delay=pause,
        leave=False,
    ) as bar:
        progress = preprocess(job, show, say)
    for output, counts, empty in zip(job.outputs, progress.counts, progress.empty, strict=True):
        size = f"{counts.documents:,} documents, {counts.tokens:,} tokens"
        written = "the labels" if output.holds_labels else f"{size}, {empty:,} empty texts skipped"
        print(f"wrote {output.prefix}.bin and .idx: {written}")
    if texts := [path for path in job.corpus.paths if path in job.corpus.unnamed_texts]:
        first = str(texts[0]).encode(errors="backslashreplace").decode()
        print_remarks(
            {"files of unknown format were read as plain text": Remark(len(texts), first)}
        )
    print_remarks(add_skips(progress.remarks, job.corpus.ignored))
    print(
        f"read {len(job.corpus.paths):,} files of {starts[-1] / 1e6:,.1f} MB in "
        f"{time.monotonic() - started:.1f} s, {progress.bad:,} bad records or files skipped"
    )
