"""Measure loading, on Linux: start-up on a large corpus or blend, and a rank's reading speed."""

import argparse
import multiprocessing
import os
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, get_args
from unittest.mock import patch

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from megatron.config.data import DataConfig, PackImpl
from megatron.data import DataPlan, Samples, TokenFile, plan_data
from megatron.data.files import checksums
from megatron.data.files.checksums import Checksums
from megatron.data.files.token_file import writing_token_file
from megatron.data.source import Source

SEQ_LENGTH, BATCH_SIZE, VOCAB_SIZE = 2048, 1024, 50304
MEAN_DOCUMENT_TOKENS = 1500
RANK_SAMPLES = 32  # of a step
READ_STEPS = 100


def write_corpus(prefix: Path, documents: int, seed: int, *, with_tokens: bool) -> int:
    """Its number of tokens. Without them, the .bin is a sparse file of zeros."""
    if Path(f"{prefix}.idx").exists():
        return len(TokenFile(prefix).tokens)
    random, tokens = np.random.default_rng(seed), 0
    with writing_token_file(prefix, VOCAB_SIZE) as writer:
        for first in range(0, documents, 10**6):
            lengths = random.integers(1, 2 * MEAN_DOCUMENT_TOKENS, min(10**6, documents - first))
            count = int(lengths.sum())
            writer.append(
                random.integers(VOCAB_SIZE, size=count * with_tokens, dtype="u2"), lengths
            )
            tokens += count
    os.truncate(f"{prefix}.bin", 2 * tokens)
    return tokens


def plan_run(keys: dict[str, Any], steps: int) -> DataPlan:
    return plan_data(
        DataConfig(**keys),
        seed=1234,
        seq_length=SEQ_LENGTH,
        batch_size=BATCH_SIZE,
        train_iters=steps,
        train_epochs=None,
        eval_interval=steps,
        eval_iters=0,
    )


def open_run(keys: dict[str, Any], steps: int) -> Samples:
    with_positions = keys.get("document_masking", False)
    return Samples(plan_run(keys, steps), "train", VOCAB_SIZE, with_positions=with_positions)


def first_batch(keys: dict[str, Any], steps: int, step: int = 1) -> str:
    """Without the reading of checksums, which `checks` measures: these files are mostly holes."""
    began, first = time.perf_counter(), (step - 1) * BATCH_SIZE
    with patch.object(checksums, "_read_checksum", return_value=0):
        samples = open_run(keys, steps)
    samples.prepare(first)
    samples.read(first + np.arange(RANK_SAMPLES))
    return f"{time.perf_counter() - began:.1f} s, {memory()}"


def reading(keys: dict[str, Any], steps: int) -> str:
    samples = open_run(keys, steps)
    samples.prepare(0)
    samples.read(np.arange(RANK_SAMPLES))
    began, blocks = time.perf_counter(), resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    for step in range(1, READ_STEPS + 1):
        samples.read(step * BATCH_SIZE + np.arange(RANK_SAMPLES))
    seconds, tokens = time.perf_counter() - began, READ_STEPS * RANK_SAMPLES * SEQ_LENGTH
    blocks = resource.getrusage(resource.RUSAGE_SELF).ru_inblock - blocks
    return f"{tokens / seconds / 1e6:.1f}M tokens/s, {blocks * 512 / tokens:.1f} disk bytes a token"


def memory() -> str:
    """Mapped files count towards the peak, but a host's ranks share them."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    private = int(status["RssAnon"].split()[0])
    return f"peak {peak >> 10:,} MiB with mapped files, then {private >> 10:,} MiB of its own"


def report(what: str, measure: Callable[..., str], *arguments: object) -> None:
    """In a new process, as a rank is."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        print(f"  {what}: {process.submit(measure, *arguments).result()}", flush=True)


def one_epoch(tokens: int) -> int:
    return max((tokens - 1) // (SEQ_LENGTH * BATCH_SIZE), 1)


def corpus(folder: Path, documents: int) -> None:
    tokens = write_corpus(folder / f"corpus{documents}", documents, 0, with_tokens=False)
    keys = {"data_path": str(folder / f"corpus{documents}"), "split": "1"}
    print(f"one epoch of {documents:,} documents, {tokens:,} tokens")
    for state in ("cold", "cached"):
        report(f"first batch, {state}", first_batch, keys, one_epoch(tokens))
    size = sum(path.stat().st_size for path in (folder / "index_cache").iterdir())
    print(f"  cache: {size >> 20:,} MiB")


def blend(folder: Path, documents: int, sources: int) -> None:
    sizes = np.random.default_rng(0).lognormal(0, 1, sources)
    prefixes = [folder / f"blend{documents}-{number}of{sources}" for number in range(sources)]
    tokens = [
        write_corpus(prefix, int(documents * size / sizes.sum()) + 10, seed, with_tokens=False)
        for seed, (prefix, size) in enumerate(zip(prefixes, sizes, strict=True))
    ]
    keys = {"train_data_paths": list(map(str, prefixes)), "train_data_weights": tokens}
    steps = one_epoch(int(0.99 * sum(tokens)))
    print(f"a blend of {sources} files, {sum(tokens):,} tokens")
    for state in ("cold", "cached"):
        report(f"first batch, {state}", first_batch, keys, steps)
    for state in ("cold", "cached"):
        report(f"batch of step {steps // 2:,}, {state}", first_batch, keys, steps, steps // 2)


def read(folder: Path) -> None:
    prefixes = [folder / f"real{number}" for number in range(30)]
    for seed, prefix in enumerate(prefixes):
        write_corpus(prefix, 10_000, seed, with_tokens=True)
    print(f"a rank's {RANK_SAMPLES} samples of {SEQ_LENGTH} tokens a step, from 30 files")
    cases = {name: {"pack_impl": name} for name in get_args(PackImpl)}
    for name, keys in (cases | {"document_masking": {"document_masking": True}}).items():
        for prefix in prefixes:
            with Path(f"{prefix}.bin").open("rb") as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        for where in ("the disk", "the page cache"):
            blended = {**keys, "train_data_paths": list(map(str, prefixes))}
            report(f"{name}, from {where}", reading, blended, READ_STEPS + 1)


def checks(folder: Path) -> None:
    """CPU time of the checks for changed files, at two sizes of a blend that has no records."""
    for documents in (1_500, 15_000):
        prefixes = [folder / f"checked{documents}-{number}" for number in range(30)]
        tokens = sum(
            write_corpus(prefix, documents, seed, with_tokens=False)
            for seed, prefix in enumerate(prefixes)
        )
        print(f"30 files, {2 * tokens / 2**30:.2f} GiB")
        plan = None
        for start in ("first start", "another run", "resume"):
            files = list(map(TokenFile, prefixes))
            for file in files:
                _ = file.fingerprint  # a start needs it anyway
            found = Checksums(None, plan.checksums if plan and start == "resume" else None)
            began = time.process_time()
            for file in files:
                found.of(file)
            print(f"  {start}: {1e3 * (time.process_time() - began):,.1f} ms")
            plan = plan_run({"train_data_paths": list(map(str, prefixes))}, READ_STEPS)
        assert plan
        sources = [Source(plan, source, SEQ_LENGTH) for source in plan.sets["train"].sources]
        for source in sources:
            source.check_unchanged()
        began = time.process_time()
        for source in sources * 2 * READ_STEPS:  # before and after each batch
            source.check_unchanged()
        each = (time.process_time() - began) / READ_STEPS
        print(f"  a step that reads all 30: {1e3 * each:.2f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["corpus", "blend", "read", "checks"])
    parser.add_argument("--documents", type=int, default=20_000_000, help="30 bytes of disk each")
    parser.add_argument("--sources", type=int, default=300, help="files of the blend")
    parser.add_argument("--folder", type=Path, help="keep the made-up files here, for another run")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (arguments.folder or Path(scratch)) / "deepy-data-benchmark"
        shutil.rmtree(folder / "index_cache", ignore_errors=True)
        if arguments.part == "corpus":
            corpus(folder, arguments.documents)
        elif arguments.part == "blend":
            blend(folder, arguments.documents, arguments.sources)
        elif arguments.part == "checks":
            checks(folder)
        else:
            read(folder)


if __name__ == "__main__":
    main()
