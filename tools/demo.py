"""`make demo`: from text that comes with Python to a trained model and a sample."""

import argparse
import json
import os
import shlex
import subprocess
import sys
import sysconfig
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
CORPUS_BYTES = 4_000_000
DOCUMENT_LINES = 120
MARKER = ".made-by-demo"
"""Empty while the demo runs. Its time is then that of the end."""
OUTPUTS = (
    *("data/corpus.jsonl", "data/tokenizer.json", "data/corpus_text_document.*"),
    *("prompts.txt", "samples.txt", "report.html"),
    *("checkpoints/latest", "checkpoints/**/*.json", "checkpoints/**/*.safetensors"),
    *("logs/*.json", "logs/*.jsonl", "logs/*.run_id"),
)


def documents() -> Iterator[str]:
    """Python's documentation topics and standard library, in pieces that can be shuffled."""
    sources = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    size = 0
    for text in [*topics.values(), *(path.read_text("utf-8", "replace") for path in sources)]:
        lines = text.splitlines(keepends=True)
        for start in range(0, len(lines), DOCUMENT_LINES):
            yield "".join(lines[start : start + DOCUMENT_LINES])
        size += len(text)
        if size > CORPUS_BYTES:
            return


def write_corpus(path: Path) -> None:
    texts = list(documents())
    order = np.random.RandomState(0).permutation(len(texts))
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"text": texts[index]}) + "\n" for index in order))


def unigram_entropy(tokens: Path) -> float:
    """The best loss of a model that knows only how common each token is."""
    counts = np.bincount(np.fromfile(tokens, np.uint16))
    shares = counts[counts > 0] / counts.sum()
    return float(-(shares * np.log(shares)).sum())


def run(title: str, script: str, *arguments: str | Path) -> None:
    words = [
        os.path.relpath(word) if isinstance(word, Path) else word
        for word in (ROOT / script, *arguments)
    ]
    print(f"\n== {title}\n$ python {shlex.join(words)}", flush=True)
    if status := subprocess.run([sys.executable, *words]).returncode:
        sys.exit(status)


def enter_fresh(folder: Path, overwrite: bool) -> None:
    """Remove the files of an earlier demo, and no others."""
    marker = folder / MARKER
    old = [path for pattern in OUTPUTS for path in folder.glob(pattern)]
    if not marker.exists() and (old or (any(folder.glob("[!.]*")) and not overwrite)):
        sys.exit(f"error: {folder} holds files that the demo did not make. Name another folder.")
    for path in old if marker.exists() and marker.read_text() and not overwrite else ():
        if path.stat().st_mtime_ns > marker.stat().st_mtime_ns:
            sys.exit(
                f"error: {path} is newer than the demo. Name another folder, or pass --overwrite."
            )
    for path in sorted(old, key=lambda path: -len(path.parts)):
        path.unlink()
        with suppress(OSError):  # it holds other files
            if path.parent != folder:
                path.parent.rmdir()
    folder.mkdir(parents=True, exist_ok=True)
    marker.write_text("")
    os.chdir(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=Path("demo"), help="where to work")
    parser.add_argument("--overwrite", action="store_true", help="replace a demo's changed files")
    arguments = parser.parse_args()
    enter_fresh(arguments.folder, arguments.overwrite)
    began = time.monotonic()
    write_corpus(Path("data/corpus.jsonl"))
    Path("prompts.txt").write_text("def __init__(self\nThe return value\n")

    tokenizer = "--input data/corpus.jsonl --vocab-size 2048 --output data/tokenizer.json"
    run("Train a tokenizer", "tools/datasets/train_tokenizer.py", *tokenizer.split())
    tokens = (
        "--input data/corpus.jsonl --output-prefix data/corpus --append-eod "
        "--tokenizer-type HFTokenizer --vocab-file data/tokenizer.json"
    )
    run("Tokenize the corpus", "tools/datasets/preprocess_data.py", *tokens.split())
    configs: list[str | Path] = [ROOT / "configs/laptop.yml", ROOT / "configs/local_setup.yml"]
    configs += ["--set", "device=cpu", "split=95,5"]
    first = ["model_parallel_size=2", "pipe_parallel_size=2", "exit_interval=100"]
    run("Train on 2 tensor x 2 pipeline ranks, and stop", "deepy.py", "train.py", *configs, *first)
    second = ["num_gpus=2", "zero_optimization.stage=1"]
    run("Resume on 2 data ranks with ZeRO-1", "deepy.py", "train.py", *configs, *second)
    sampling = ["temperature=0.8", "top_k=20", "-i", "prompts.txt"]
    run("Write a sample", "deepy.py", "generate.py", *configs, *sampling)
    run("Draw the curves", "deepy.py", "report", "logs")
    Path(MARKER).write_text("finished\n")

    lines = map(json.loads, Path("logs/metrics.jsonl").read_text().splitlines())
    loss = [line["valid_loss"] for line in lines if "valid_loss" in line][-1]
    entropy = unigram_entropy(Path("data/corpus_text_document.bin"))
    print(
        f"\nValidation loss {loss:.2f}, against a unigram entropy of {entropy:.2f}. "
        f"The demo took {time.monotonic() - began:.0f} s."
    )


if __name__ == "__main__":
    main()
