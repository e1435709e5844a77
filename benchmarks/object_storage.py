"""Measure training from S3 against training from disk, and the most that the loader can deliver.

The server is `rclone serve s3` on loopback, behind a proxy that delays every request.
"""

import argparse
import multiprocessing
import os
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import psutil

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from benchmarks.watched_job import WatchedJob
from megatron.config.data import DataConfig
from megatron.data import Samples, plan_data
from megatron.data.files.token_file import writing_token_file
from megatron.data.samples import object_cache
from tests.support.s3 import BUCKET, Proxy, s3_environment, serving_s3

MEAN_DOCUMENT_TOKENS = 700  # about that of web text
SEQ_LENGTH, RANK_SAMPLES = 2048, 32
WARMUP_STEPS = 5
MODEL = {
    **{"tokenizer_type": "CharLevelTokenizer", "num_layers": 2, "hidden_size": 128},
    **{"num_attention_heads": 4, "max_position_embeddings": 512, "train_batch_size": 8},
    **{"optimizer": {"type": "Adam", "params": {"lr": 1e-3}}, "compile": False},
    **{"log_interval": 1, "eval_iters": 0, "split": "1"},
}


def write_corpus(prefix: Path, size: int, with_tokens: bool) -> None:
    """About `size` bytes. Without tokens, the .bin is a sparse file of zeros."""
    random = np.random.default_rng(0)
    lengths = random.integers(1, 2 * MEAN_DOCUMENT_TOKENS, size // (2 * MEAN_DOCUMENT_TOKENS))
    with writing_token_file(prefix, 512) as writer:
        writer.append(random.integers(256, size=lengths.sum() * with_tokens, dtype="u2"), lengths)
    os.truncate(f"{prefix}.bin", 2 * lengths.sum())


def traffic(proxy: Proxy, tokens: int) -> str:
    return (
        f"{len(proxy.requests) / tokens * 1e6:,.0f} requests a million tokens, "
        f"{sum(proxy.body_sizes) / tokens:,.1f} bytes a token"
    )


def train(folder: Path, proxy: Proxy, size: int, steps: int, rounds: int) -> None:
    """The cases take turns, each run with an empty cache, and each case's best run counts."""
    write_corpus(folder / BUCKET / "web", size, with_tokens=True)
    url = f"s3://{BUCKET}/web"
    cases: dict[str, dict[str, Any]] = {
        "disk": {"data_path": str(folder / BUCKET / "web")},
        "store, the corpus fits in the cache": {"data_path": url},
        "store, the corpus is 10x the cache": {
            "data_path": url,
            "object_cache_gib": size / 10 / 2**30,
        },
    }
    speeds, notes, losses = dict.fromkeys(cases, 0.0), {}, set()
    for number, name in enumerate([*cases] * rounds):
        run, began = folder / f"run{number}", time.monotonic()
        proxy.requests, proxy.body_sizes = [], []
        caches = {"XDG_CACHE_HOME": str(run / "cache")}
        job = WatchedJob(run, MODEL | cases[name] | {"train_iters": steps}, environment=caches)
        job.wait_until(job.step)
        first_step = time.monotonic() - began
        job.finish()
        lines = job.lines()
        losses.add(tuple(line["loss"] for line in lines))
        seconds = sum(line["step_seconds"] for line in lines[WARMUP_STEPS:])
        speed = (lines[-1]["tokens"] - lines[WARMUP_STEPS - 1]["tokens"]) / seconds
        speeds[name] = max(speeds[name], speed)
        notes[name] = f"first step after {first_step:.1f} s, {traffic(proxy, lines[-1]['tokens'])}"
    for name, speed in speeds.items():
        print(f"{name}: {speed:,.0f} tokens/s, {speed / speeds['disk']:.3f}x; {notes[name]}")
    print("the losses are", "identical" if len(losses) == 1 else "DIFFERENT")


def read(keys: dict[str, Any], steps: int, pace: float | None) -> str:
    """Read a rank's batches from an empty cache, and sleep as if each were trained on."""
    data = DataConfig(split="1", **keys)
    plan = plan_data(
        data,
        seed=1,
        seq_length=SEQ_LENGTH,
        batch_size=RANK_SAMPLES,
        train_iters=steps,
        train_epochs=None,
        eval_interval=0,
        eval_iters=0,
    )
    samples = Samples(plan, "train", 512, cache=object_cache(data))
    samples.prepare(0)
    began, own = time.perf_counter(), time.process_time()
    numbers = (step * RANK_SAMPLES + np.arange(RANK_SAMPLES) for step in range(steps))
    tokens, waited, due = 0, 0.0, 0.0
    for rows in samples.read_each(numbers):
        # As in training, a batch is read while the device works on the one before.
        now = time.perf_counter()
        waited += max(now - due, 0) if tokens else 0
        time.sleep(max(due - now, 0))
        due = max(now, due) + (rows.tokens.size / pace if pace else 0)
        tokens += rows.tokens.size
    seconds, own = time.perf_counter() - began, time.process_time() - own
    helpers = sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children())
    kept = f", {tokens / pace / (tokens / pace + waited):.3f} of the pace" if pace else ""
    return (
        f"{tokens / seconds / 1e6:.2f}M tokens/s{kept}; CPU seconds a million tokens: "
        f"{own / tokens * 1e6:.3f} in the rank, {helpers / tokens * 1e6:.3f} in its helpers"
    )


def loader(folder: Path, proxy: Proxy, size: int, steps: int, pace: float | None) -> None:
    write_corpus(folder / BUCKET / "web", size, with_tokens=True)
    write_corpus(folder / BUCKET / "vast", 30 * size, with_tokens=False)
    cache = {"object_cache_gib": size / 10 / 2**30}
    cases: dict[str, dict[str, Any]] = {
        "disk": {"data_path": str(folder / BUCKET / "web")},
        "store, the corpus fits in the cache": {"data_path": f"s3://{BUCKET}/web"},
        "store, the corpus is 10x the cache": {"data_path": f"s3://{BUCKET}/web", **cache},
        "store, the corpus is 300x the cache": {"data_path": f"s3://{BUCKET}/vast", **cache},
    }
    for number, (name, keys) in enumerate(cases.items()):
        os.environ["XDG_CACHE_HOME"] = str(folder / f"cache{number}")
        proxy.requests, proxy.body_sizes = [], []
        count = steps // 5 if "300x" in name else steps  # every piece takes a request there
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as rank:
            result = rank.submit(read, keys, count, pace).result()
        print(f"{name}: {result}; {traffic(proxy, count * RANK_SAMPLES * SEQ_LENGTH)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["train", "loader"])
    parser.add_argument("--latency", type=float, default=0.05, help="seconds added to a request")
    parser.add_argument("--corpus-mib", type=int, default=640, help="the size of the corpus")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rounds", type=int, default=2, help="runs of each case of `train`")
    parser.add_argument("--pace", type=float, help="tokens/s that `loader` consumes (no limit)")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder, size = Path(scratch), arguments.corpus_mib << 20
        (folder / BUCKET).mkdir()
        with serving_s3(folder, etags=False) as port, Proxy(port) as proxy:
            for name in [name for name in os.environ if name.startswith(("AWS_", "FSSPEC_S3"))]:
                del os.environ[name]
            os.environ.update(s3_environment(proxy.url), OMP_NUM_THREADS="1")
            proxy.latency = arguments.latency
            if arguments.part == "train":
                train(folder, proxy, size, arguments.steps, arguments.rounds)
            else:
                loader(folder, proxy, size, arguments.steps, arguments.pace)


if __name__ == "__main__":
    main()
