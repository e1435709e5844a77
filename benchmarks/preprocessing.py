"""Measure preprocess_data.py as a user runs it: speed, memory, and ids against `tokenizers`."""

import argparse
import gzip
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import tokenizers
from huggingface_hub import hf_hub_download

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from allocator import use_fastest_allocator

from megatron.data.files.token_file import TokenFile
from megatron.preprocessing.files import matching

TOOL = Path(__file__).resolve().parents[1] / "tools/datasets/preprocess_data.py"
MODELS = {"GPT-2": "openai-community/gpt2", "Pythia": "EleutherAI/pythia-14m"}
DOCUMENT_CHARACTERS = 4000  # about a web page

# Runs a script, then prints its own process's CPU time, and the peak KiB of it or any worker.
# Its own ru_maxrss would count the memory of this benchmark.
_MEASURED = """
import re, resource, runpy, sys, time
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
own = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
print(time.process_time(), max(own, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss))
"""


class Cost(NamedTuple):
    seconds: float
    main_cpu_seconds: float
    peak_mb: float


def documents(patterns: list[str]) -> Iterator[str]:
    for path in (path for pattern in patterns for path in matching(pattern)):
        opener = gzip.open if path.suffix in (".gz", ".dz") else open
        with opener(path, "rt", encoding="utf-8", errors="replace") as file:
            while lines := file.readlines(DOCUMENT_CHARACTERS):
                if text := "".join(lines).strip():
                    yield text


def write_corpus(patterns: list[str], path: Path, every: int) -> tuple[float, list[str]]:
    """The megabytes of text, and a sample of the lines."""
    size, sample = 0, []
    with path.open("w", encoding="utf-8") as file:
        for number, text in enumerate(documents(patterns)):
            line = json.dumps({"id": number, "text": text}, ensure_ascii=False)
            print(line, file=file)
            size += len(text.encode())
            sample += [line] if number % every == 0 else []
    return size / 1e6, sample


def preprocess(inputs: list[Path], tokenizer_file: str, workers: int) -> Cost:
    """From the start of the interpreter until the files are on the disk."""
    command = [TOOL, "--input", *inputs]
    command += ["--output-prefix", inputs[0].parent / "out", "--append-eod", "--workers", workers]
    command += ["--overwrite"]
    command += ["--tokenizer-type", "HFTokenizer", "--vocab-file", tokenizer_file]
    started = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", _MEASURED, *map(str, command)])
    cpu_seconds, peak_kib = map(float, output.split()[-2:])
    return Cost(time.perf_counter() - started, cpu_seconds, peak_kib * 1024 / 1e6)


_reference: tokenizers.Tokenizer


def _encode_line(line: str) -> list[int]:
    return _reference.encode(json.loads(line)["text"]).ids


def one_at_a_time(lines: list[str], tokenizer_file: str) -> tuple[float, list[list[int]]]:
    """GPT-NeoX's way, less its start-up and its writing: the seconds, and the ids."""
    global _reference
    _reference = tokenizers.Tokenizer.from_file(tokenizer_file)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        started = time.perf_counter()
        ids = list(pool.imap(_encode_line, lines, chunksize=25))
        return time.perf_counter() - started, ids


def copies(corpus: Path, count: int) -> list[Path]:
    """A file that is named twice is read once."""
    return [shutil.copyfile(corpus, corpus.with_stem(f"copy{n}")) for n in range(count)]


def report(title: str, megabytes: float, cost: Cost) -> None:
    print(
        f"{title}: {megabytes:,.0f} MB in {cost.seconds:.1f} s, {megabytes / cost.seconds:.1f} "
        f"MB/s, largest process {cost.peak_mb:.0f} MB",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    sources = [f"{sysconfig.get_path('purelib')}/{name}/**/*.py" for name in ("torch", "sympy")]
    add("--text", nargs="+", default=sources, help="globs of text files, plain or gzipped")
    add("--compare-every", type=int, default=40, help="`tokenizers` does one document in so many")
    arguments = parser.parse_args()
    cores = os.sched_getaffinity(0)
    files = {name: hf_hub_download(model, "tokenizer.json") for name, model in MODELS.items()}
    with tempfile.TemporaryDirectory() as folder:
        corpus, every = Path(folder, "corpus.jsonl"), arguments.compare_every
        megabytes, sample = write_corpus(arguments.text, corpus, every)
        sampled = sum(len(json.loads(line)["text"].encode()) for line in sample) / 1e6
        os.sched_setaffinity(0, [min(cores)])
        for name, file in files.items():
            cost = preprocess([corpus], file, workers=1)
            report(f"{name}, one core", megabytes, cost)
            seconds, expected = one_at_a_time(sample, file)
            written = TokenFile(Path(folder, "out_text_document"))
            if expected != [written[n][:-1].tolist() for n in range(0, len(written), every)]:
                sys.exit(f"{name}: the ids differ from those of tokenizers")
            print(
                f"  tokenizers {tokenizers.__version__}, a document at a time: {sampled:.1f} MB at "
                f"{sampled / seconds:.2f} MB/s, the same ids; we are "
                f"{megabytes / cost.seconds / (sampled / seconds):.0f} times as fast"
            )
            report(
                "  the text twice", 2 * megabytes, preprocess(copies(corpus, 2), file, workers=1)
            )
        os.sched_setaffinity(0, cores)
        cost = preprocess(copies(corpus, 10), files["GPT-2"], workers=len(cores))
        report(f"GPT-2, {len(cores)} cores, the text ten times", 10 * megabytes, cost)
        print(f"  the main process: {10 * megabytes / cost.main_cpu_seconds:.0f} MB a CPU second")


if __name__ == "__main__":
    use_fastest_allocator()
    main()
