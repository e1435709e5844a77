"""Tokenizing a corpus into token files: on many cores, in input order, and resumably."""

import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import xxhash
from tqdm import tqdm

from megatron.config.data import TokenizerConfig
from megatron.data.files.labels import LABEL_DTYPE
from megatron.data.files.token_file import TokenWriter, scratch_sizes, token_dtype
from megatron.data.files.token_record import TokenRecord
from megatron.errors import UserError
from megatron.preprocessing.blocks import BLOCK_BYTES, BLOCK_COST
from megatron.preprocessing.encoding import BlockEncoder, Encoded, EncodingOptions
from megatron.preprocessing.journal import Journal, JournalEntry, work_folder
from megatron.preprocessing.labelling import Labelling, Remark, add_remarks
from megatron.preprocessing.pool import map_in_order
from megatron.preprocessing.reading import PlacedBlock, ReadPosition, TextCorpus
from megatron.preprocessing.remote import on_disk, status_of
from megatron.preprocessing.skips import Skip
from megatron.preprocessing.token_output import TokenOutput
from megatron.storage.outputs import OtherWorkError
from megatron.tokenizer import HuggingFaceTokenizer, Tokenizer, build_tokenizer

READING_RULES = 3
"""A version that rises when the same files give other documents. No job resumes across it."""
TOKENS_WORTH_KEEPING = 1 << 24
"""The tokens after which a refused job keeps its work, so that `--overwrite` resumes it."""
SHOWN_ERRORS = 20
LOG_SECONDS = 60


class Output(NamedTuple):
    key: str
    prefix: str
    holds_labels: bool


@dataclass(frozen=True)
class PreprocessingJob:
    corpus: TextCorpus
    output_prefix: str
    tokenizer: TokenizerConfig
    append_eod: bool
    ftfy: bool
    workers: int
    cut_from: str | None = None
    """A shard's `listing_digest` of the whole input."""
    labelling: Labelling | None = None
    overwrite: bool = False
    chat_template: str | None = None
    """A template to use in place of the tokenizer's."""

    @property
    def outputs(self) -> list[Output]:
        outputs = []
        for key in self.corpus.keys:
            outputs.append(Output(key, f"{self.output_prefix}_{key}_document", False))
            if self.labelling:
                prefix = self.output_prefix + self.labelling.label_ending(key)
                outputs.append(Output(key, prefix, True))
        return outputs


def preprocess(
    job: PreprocessingJob, on_progress: Callable[[JournalEntry], object]
) -> JournalEntry:
    """Write each output and its record."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # there is a process for each core already
    tokenizer = build_tokenizer(job.tokenizer)
    if job.chat_template:
        if not isinstance(tokenizer, HuggingFaceTokenizer):
            raise UserError(
                f"--chat-template needs a tokenizer with a tokenizer.json, and {tokenizer.name} "
                "has only a SentencePiece model. Convert it with `transformers`"
            )
        tokenizer.take_chat_template({"chat_template": job.chat_template})
    tokenizer.tokenize_plain("")  # one that takes no text says so here, under its own name
    eod, outputs = tokenizer.eod if job.append_eod else None, job.outputs
    keys, limit = tuple(job.corpus.keys), job.corpus.max_line_mib
    options = EncodingOptions(keys, eod, job.ftfy, job.labelling, job.corpus.joins_lists)
    dtype = token_dtype(tokenizer.vocab_size)
    if job.labelling:  # a template's errors are found here, under the tokenizer's own name
        BlockEncoder(tokenizer, options, limit)
    with work_folder(job.output_prefix) as work, ExitStack() as stack:
        targets = []
        for number, output in enumerate(outputs):
            kind = LABEL_DTYPE if output.holds_labels else dtype
            targets.append(TokenOutput(output.prefix, work / f"key{number}", kind, job.overwrite))
        _check_outputs(job, targets)
        # Workers load this copy, so that they agree, and none of them goes to the network.
        copy = work / "tokenizer" / job.tokenizer.tokenizer_type
        saved = tokenizer.save(copy).inside(copy)
        journal = Journal(work, job.corpus, _settings_digest(options, copy), len(outputs))
        blocks = journal.resume(partial(_is_on_disk, targets))
        if journal.latest.place != ReadPosition():
            say(f"resuming after {journal.latest.counts[0].documents:,} documents")
        elif journal.path.exists():
            say(f"starting again: {work} is from other files or settings")
        journal.save()  # before the writers drop what an older entry describes
        writers = [
            stack.enter_context(closing(TokenWriter(target.folder, target.dtype, counts)))
            for target, counts in zip(targets, journal.latest.counts, strict=True)
        ]
        tasks = _tasks(blocks)
        if job.workers == 1:
            results: Iterator[list[Encoded]] = map(BlockEncoder(tokenizer, options, limit), tasks)
        else:
            build = partial(_build_encoder, saved, options, limit)
            results = stack.enter_context(closing(map_in_order(build, tasks, job.workers)))
        try:
            with journal.saving(writers):
                for result in results:
                    for encoded in result:
                        job.corpus.report(encoded.skips)
                        progress = _append(encoded, targets, writers, journal.latest)
                        journal.advance(progress, encoded.first_file)
                    on_progress(journal.latest)
            _publish(job, targets, writers, journal.latest, tokenizer, eod)
        except OtherWorkError:
            if journal.latest.counts[0].tokens < TOKENS_WORTH_KEEPING:
                journal.path.unlink(missing_ok=True)
            raise
    return journal.latest


def _publish(
    job: PreprocessingJob,
    targets: Sequence[TokenOutput],
    writers: Sequence[TokenWriter],
    progress: JournalEntry,
    tokenizer: Tokenizer,
    eod: int | None,
) -> None:
    for output, writer in zip(job.outputs, writers, strict=True):
        if job.labelling:
            job.labelling.check(progress.remarks, writer.counts.documents)
        job.corpus.require_documents(output.key, writer.counts.documents)
        writer.finish()
    chat = job.labelling.chat_settings(tokenizer) if job.labelling else None
    records = [
        TokenRecord.describing(
            writer.counts, tokenizer, job.tokenizer, eod, job.cut_from, output.holds_labels, chat
        )
        for output, writer in zip(job.outputs, writers, strict=True)
    ]
    for target, writer in zip(targets, writers, strict=True):
        target.compare(writer)
    for target in targets:
        target.withdraw()
    for target, writer, record in zip(targets, writers, records, strict=True):
        target.publish(writer, record.to_json())


def add_skips(remarks: Mapping[str, Remark], skips: Iterable[Skip]) -> Mapping[str, Remark]:
    """Count each skip under its cause."""
    for cause, place, _ in skips:
        printable = place.encode(errors="backslashreplace").decode()
        remarks = add_remarks(remarks, {f"{cause} were skipped": Remark(1, printable)})
    return remarks


def _append(
    encoded: Encoded,
    targets: Sequence[TokenOutput],
    writers: Sequence[TokenWriter],
    before: JournalEntry,
) -> JournalEntry:
    for target, writer, documents in zip(targets, writers, encoded.by_output, strict=True):
        target.append(writer, documents.tokens, documents.lengths)
    empty = zip(before.empty, encoded.by_output, strict=True)
    return JournalEntry(
        encoded.place,
        tuple(writer.counts for writer in writers),
        tuple(count + documents.empty for count, documents in empty),
        before.bad + sum(bool(skip.message) for skip in encoded.skips),
        add_skips(add_remarks(before.remarks, encoded.remarks), encoded.skips),
    )


def _tasks(blocks: Iterable[PlacedBlock]) -> Iterator[list[PlacedBlock]]:
    """Group the blocks into tasks, so that small files go to a worker together."""
    task, size = [], 0
    for place, block in blocks:
        task.append((place, block))
        size += len(block.data) + BLOCK_COST
        if size >= BLOCK_BYTES:
            yield task
            task, size = [], 0
    if task:
        yield task


def _build_encoder(config: TokenizerConfig, options: EncodingOptions, limit: int) -> BlockEncoder:
    return BlockEncoder(build_tokenizer(config), options, limit)


def _settings_digest(options: EncodingOptions, tokenizer_folder: Path) -> int:
    digest = xxhash.xxh3_64(repr(options).encode(), READING_RULES)
    for path in sorted(tokenizer_folder.glob("*")):
        digest.update(path.read_bytes())
    return digest.intdigest()


def _is_on_disk(targets: Sequence[TokenOutput], progress: JournalEntry) -> bool:
    return all(
        path.is_file() and path.stat().st_size >= size
        for target, counts in zip(targets, progress.counts, strict=True)
        for path, size in scratch_sizes(target.folder, target.dtype, counts).items()
    )


def _check_outputs(job: PreprocessingJob, targets: Sequence[TokenOutput]) -> None:
    prefixes = [output.prefix for output in job.outputs]
    for key, prefix, _ in job.outputs:
        if prefixes.count(prefix) > 1:
            raise UserError(
                f"--jsonl-keys: two outputs would be named {prefix}. Give one key, not named label"
            )
        if "/" in key:
            raise UserError(f'--jsonl-keys: "{key}" cannot be part of a file name. Rename it')
    tokenizer_files = filter(None, (job.tokenizer.vocab_file, job.tokenizer.merge_file))
    inputs = [*on_disk(job.corpus.paths), *map(Path, tokenizer_files)]
    for target in targets:
        target.check(inputs)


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
    starts = list(accumulate((status_of(path).size for path in job.corpus.paths), initial=0))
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
        progress = preprocess(job, show)
    for output, counts, empty in zip(job.outputs, progress.counts, progress.empty, strict=True):
        size = f"{counts.documents:,} documents, {counts.tokens:,} tokens"
        written = "the labels" if output.holds_labels else f"{size}, {empty:,} empty texts skipped"
        print(f"wrote {output.prefix}.bin and .idx: {written}")
    print_remarks(add_skips(progress.remarks, job.corpus.ignored))
    print(
        f"read {len(job.corpus.paths):,} files of {starts[-1] / 1e6:,.1f} MB in "
        f"{time.monotonic() - started:.1f} s, {progress.bad:,} bad records or files skipped"
    )
