"""A job that is stopped, and run again, writes what an unbroken one does."""

import gzip
import json
import os
import shutil
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.config.data import TokenizerConfig
from megatron.errors import UserError
from megatron.preprocessing import blocks, preprocess
from megatron.preprocessing.reading import TextCorpus

BYTES = TokenizerConfig(tokenizer_type="CharLevelTokenizer")


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    for module in (blocks, preprocess):
        monkeypatch.setattr(module, "BLOCK_BYTES", 100)


def lines(name):
    records = ({"a": f"{name} {n}" * (n % 4), "b": str(n)} for n in range(20))
    return "".join(json.dumps(record) + "\n" for record in records).encode()


def job_in(folder):
    paths = [folder / name for name in ("x.jsonl", "y.jsonl.gz", "z.jsonl")]
    for path, pack in zip(paths, (bytes, gzip.compress, bytes), strict=True):
        path.write_bytes(pack(lines(path.name)))
    return preprocess.PreprocessingJob(
        TextCorpus(paths, ["a", "b"]), str(folder / "out/p"), BYTES, True, False, 1
    )


def run(job, stop_after=None):
    """The progress after each block that this run did."""
    seen = []

    def on_progress(progress):
        seen.append(progress)
        if len(seen) == stop_after:
            raise KeyboardInterrupt

    with suppress(KeyboardInterrupt):
        preprocess.preprocess(job, on_progress)
    return seen


def finish(job):
    """Compare with an unbroken run. Returns the blocks that this one did not repeat."""
    folder = Path(job.output_prefix).parent
    seen = run(job)
    written = {path.name: path.read_bytes() for path in folder.iterdir()}
    shutil.rmtree(folder)
    unbroken = run(job)
    assert written == {path.name: path.read_bytes() for path in folder.iterdir()}
    assert seen == unbroken[len(unbroken) - len(seen) :]
    return len(unbroken) - len(seen)


@settings(max_examples=10)
@given(stops=st.lists(st.integers(1, 5), min_size=1, max_size=3))
def test_no_block_is_done_twice_and_a_torn_tail_is_dropped(stops):
    with tempfile.TemporaryDirectory() as name:
        job = job_in(Path(name))
        for stop in stops:
            run(job, stop)
            for path in Path(name).glob("out/*/key*/*"):
                path.write_bytes(path.read_bytes() + b"torn")
        assert finish(job) == sum(stops)


@pytest.mark.parametrize("edited", [None, 0, 8, 11, 12])
def test_small_files_that_were_written_together_resume_together(tmp_path, monkeypatch, edited):
    monkeypatch.setattr(preprocess, "BLOCK_BYTES", 4 * blocks.BLOCK_COST)
    paths = [tmp_path / f"{number:02}.txt" for number in range(20)]
    for path in paths:
        path.write_text(path.name)
    job = replace(job_in(tmp_path), corpus=TextCorpus(paths))
    assert [progress.place.file for progress in run(job, stop_after=3)] == [3, 7, 11]
    if edited is not None:
        paths[edited].write_text("other text")
    assert finish(replace(job, corpus=TextCorpus(paths))) == {0: 0, 8: 2, 11: 2}.get(edited, 3)


@pytest.mark.parametrize("remedy", ["mend", "skip", "rewrite", "leave out"])
def test_a_bad_line_loses_no_earlier_work(tmp_path, remedy):
    job = job_in(tmp_path)
    last = job.corpus.paths[-1]
    files = [progress.place.file for progress in run(job)]
    job = replace(job, overwrite=True)
    last.write_bytes(lines("z.jsonl") + b"junk\n")
    with pytest.raises(UserError, match=r"z\.jsonl, line 21"):
        run(job)
    if remedy == "skip":
        job = replace(job, corpus=replace(job.corpus, skip=print))
    elif remedy == "leave out":
        job = replace(job, corpus=replace(job.corpus, paths=job.corpus.paths[:-1]))
    else:
        last.write_bytes(lines("z.jsonl" if remedy == "mend" else "other"))
    assert finish(job) >= (len(files) - 1 if remedy in ("mend", "skip") else files.index(2))


def test_a_cut_short_archive_that_is_fetched_again_is_not_tokenized_again(tmp_path):
    job = job_in(tmp_path)
    archive, whole = job.corpus.paths[1], gzip.compress(lines("y"), 0)
    archive.write_bytes(whole[:-150])
    with pytest.raises(UserError, match="cannot read"):
        run(job)
    archive.write_bytes(whole)
    assert run(job, stop_after=1)[0].place[:2] > (1, 2)
    finish(job)


@pytest.mark.parametrize("change", ["flag", "order", "earlier file", "journal", "scratch"])
def test_progress_that_no_longer_holds_is_not_used(tmp_path, change):
    job = job_in(tmp_path)
    assert run(job, stop_after=10)[-1].place.file == 1
    work, first = tmp_path / "out/p_preprocess.partial", job.corpus.paths[0]
    match change:
        case "flag":
            job = replace(job, append_eod=False)
        case "order":
            job = replace(job, corpus=replace(job.corpus, paths=job.corpus.paths[::-1]))
        case "earlier file":
            first.write_bytes(lines("X.JSONL"))
            os.utime(first, (0, 0))
        case "journal":
            (work / "journal.json").write_text("[")
        case "scratch":
            os.truncate(work / "key1/tokens", 2)
    assert finish(job) == 0


def test_what_was_skipped_is_not_kept_once_skipping_is_off(tmp_path):
    job = job_in(tmp_path)
    job.corpus.paths[0].write_bytes(b"junk\n" + lines("x"))
    run(replace(job, corpus=replace(job.corpus, skip=print)), stop_after=10)
    with pytest.raises(UserError, match=r"x\.jsonl, line 1"):
        run(job)
