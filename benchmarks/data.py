"""Measure the data layer: preprocessing, reading, start-up on a large corpus, and blending."""

import argparse
import json
import os
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from megatron.config.data import DataConfig, TokenizerConfig
from megatron.data import Samples, open_samples, plan_data
from megatron.data.blend import Blend
from megatron.data.cache import ArrayCache
from megatron.data.json_lines import MAX_LINE_MIB
from megatron.data.preprocess import Encoder, preprocess
from megatron.data.token_file import writing_token_file
from megatron.tokenizer import build_tokenizer

SEQ_LENGTH, BATCH_SIZE, VOCAB_SIZE = 2048, 1024, 50304
MEAN_DOCUMENT_TOKENS = 1500


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def training_samples(prefix: str, steps: int) -> Samples:
    plan = plan_data(
        DataConfig(data_path=prefix, split="1"),
        seed=1234,
        seq_length=SEQ_LENGTH,
        batch_size=BATCH_SIZE,
        train_iters=steps,
        train_epochs=None,
        eval_interval=steps,
        eval_iters=0,
    )
    samples = open_samples(plan, "train", vocab_size=VOCAB_SIZE, eod=None)
    assert samples is not None
    return samples


def preprocess_and_read(folder: Path, workers: int) -> None:
    """On the sources of Python's standard library, with GPT-2's tokenizer."""
    corpus, library = folder / "corpus.jsonl", Path(sysconfig.get_path("stdlib"))
    with corpus.open("w") as file:
        for path in sorted([*library.glob("*.py"), *library.glob("*/*.py")]):
            print(json.dumps({"text": path.read_text("utf-8", errors="replace")}), file=file)
    tokenizer = build_tokenizer(TokenizerConfig(tokenizer_type="HFGPT2Tokenizer"))
    encoder = Encoder(tokenizer, ["text"], [tokenizer.eod])
    elapsed = seconds(
        lambda: preprocess(
            [corpus],
            str(folder / "corpus"),
            encoder,
            workers=workers,
            max_line_mib=MAX_LINE_MIB,
            on_progress=lambda _documents: None,
        )
    )
    megabytes = corpus.stat().st_size / 1e6
    print(f"preprocess {megabytes:.0f} MB, --workers {workers}: {megabytes / elapsed:.1f} MB/s")
    steps = 20
    samples = training_samples(str(folder / "corpus_text_document"), steps)
    batches = np.arange(steps * BATCH_SIZE).reshape(steps, BATCH_SIZE)
    elapsed = sum(seconds(partial(samples.read, batch)) for batch in batches)
    print(f"read: {batches.size * SEQ_LENGTH / elapsed / 1e6:.0f}M tokens/s")


def start_up(folder: Path, documents: int) -> None:
    """One epoch of a synthetic index, whose .bin is a sparse file of zeros."""
    prefix, random, tokens = str(folder / "large"), np.random.default_rng(0), 0
    with writing_token_file(prefix, VOCAB_SIZE) as writer:
        for first in range(0, documents, 10**6):
            lengths = random.integers(1, 2 * MEAN_DOCUMENT_TOKENS, min(10**6, documents - first))
            writer.append([], lengths)
            tokens += int(lengths.sum())
    os.truncate(f"{prefix}.bin", 2 * tokens)
    steps = max((tokens - 1) // (SEQ_LENGTH * BATCH_SIZE), 1)
    for state in ("cold", "cached"):
        elapsed = seconds(lambda: training_samples(prefix, steps).read(np.arange(8)))
        print(f"first batch, {documents:,} documents, {tokens:,} tokens, {state}: {elapsed:.1f} s")


def resume_blend(folder: Path, sources: int, position: int) -> None:
    weights = np.random.default_rng(0).lognormal(0, 1, sources)
    shares = (weights / weights.sum()).tolist()
    for state in ("cold", "cached"):
        elapsed = seconds(lambda: Blend(shares, ArrayCache(folder)).locate(np.array([position])))
        print(f"sample {position:,} of a blend of {sources}, {state}: {elapsed:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--documents", type=int, default=20_000_000, help="35 bytes of disk each")
    parser.add_argument("--sources", type=int, default=30)
    parser.add_argument("--position", type=int, default=150_000_000)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        preprocess_and_read(Path(name), arguments.workers)
        start_up(Path(name), arguments.documents)
        resume_blend(Path(name), arguments.sources, arguments.position)


if __name__ == "__main__":
    main()
