"""Measure `deepy preprocess` on one core, start-up included, for each style of tokenizer.

Each row is the real command in a fresh process. Its peer is a plain loop over the tokenizer's own
library, on a sample of the documents, with no start-up and no writing. The sample's ids must be
those in the token file. The default prose is that of Debian's dict-gcide, dict-wn, linux-doc,
python3-doc and debian-handbook, and the default code is the Python that is installed.
"""

import argparse
import gzip
import json
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

import tokenizers

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from allocator import use_fastest_allocator
from tokenizer_styles import Style, Styles

from megatron.config.data import TokenizerConfig
from megatron.data.files.token_file import TokenFile
from megatron.preprocessing.files import matching
from megatron.tokenizer import build_tokenizer

DEEPY = Path(__file__).resolve().parents[1] / "deepy.py"
PROSE = ("dictd/*.dz", "doc/**/*.rst.txt", "doc/debian-handbook/**/*.html")
DOCUMENT_CHARACTERS = 4000  # about a web page
TRAINING_EVERY = 12  # tokenizers are trained on one document in so many

# Runs a script, then prints its memory. Its ru_maxrss would count that of this benchmark.
_MEASURED = """
import atexit, runpy, sys
del sys.argv[0]
atexit.register(lambda: print(open("/proc/self/status").read()))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Corpus(NamedTuple):
    path: Path
    megabytes: float
    texts: list[str]


def documents(patterns: list[str]) -> Iterator[str]:
    for name in (name for pattern in patterns for name in matching(pattern)):
        opener = gzip.open if name.suffix in (".gz", ".dz") else open
        with opener(name, "rt", encoding="utf-8", errors="replace") as file:
            while lines := file.readlines(DOCUMENT_CHARACTERS):
                if text := "".join(lines).strip():
                    yield text


def write_corpus(patterns: list[str], path: Path, megabytes: float) -> Corpus:
    """At most so much text, with no document twice."""
    size = 0
    texts: dict[str, None] = {}
    for text in documents(patterns):
        if size >= megabytes * 1e6:
            break
        size += 0 if text in texts else len(text.encode())
        texts[text] = None
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    return Corpus(path, size / 1e6, list(texts))


def preprocess(corpus: Corpus, style: Style, prefix: Path) -> tuple[float, float]:
    """The seconds from the interpreter's start until the files are on the disk, and the peak MB."""
    command = [str(DEEPY), "preprocess", f"--input={corpus.path}", f"--output-prefix={prefix}"]
    command += ["--tokenizer-type", style.tokenizer_type, "--vocab-file", style.vocab_file]
    started = time.perf_counter()
    output = subprocess.check_output([sys.executable, "-c", _MEASURED, *command, "--workers", "1"])
    seconds = time.perf_counter() - started
    return seconds, int(re.findall(rb"VmHWM:\s*(\d+)", output)[0]) * 1024 / 1e6


def plain_encoder(style: Style) -> Callable[[str], list[int]]:
    """The `encode` of the tokenizer's own library."""
    if style.tokenizer_type == "HFTokenizer" and style.vocab_file.endswith(".json"):
        backend = tokenizers.Tokenizer.from_file(style.vocab_file)
        return lambda text: backend.encode(text).ids
    return build_tokenizer(TokenizerConfig(**style._asdict())).tokenize


def measure(name: str, style: Style, corpora: dict[str, Corpus], every: int) -> None:
    encode = plain_encoder(style)
    for kind, corpus in corpora.items():
        with tempfile.TemporaryDirectory() as folder:
            seconds, peak = preprocess(corpus, style, Path(folder, "out"))
            sample, started = corpus.texts[::every], time.perf_counter()
            expected = [encode(text) for text in sample]
            plain = len("".join(sample).encode()) / 1e6 / (time.perf_counter() - started)
            written = TokenFile(Path(folder, "out_text_document"))
            if expected != [written[n].tolist() for n in range(0, len(written), every)]:
                sys.exit(f"{name}, {kind}: the ids differ from those of the plain loop")
        speed = corpus.megabytes / seconds
        cells = name, kind, f"{speed:.1f}", f"{plain:.2f}", f"{speed / plain:.1f}", f"{peak:.0f}"
        print("|", " | ".join(cells), "|", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--share", default="/usr/share", help="the folder that holds the default prose")
    add("--prose", nargs="+", help="globs of text files, plain or gzipped")
    add("--code", nargs="+", default=[f"{sysconfig.get_path('purelib')}/**/*.py"], help="the same")
    add("--megabytes", type=float, default=180, help="the most text of each kind")
    add("--styles", nargs="+", help="the names of rows; all by default")
    add("--tokenizer", nargs=2, metavar=("TYPE", "VOCAB_FILE"), help="measure this one instead")
    add("--trained", type=Path, help="a folder that keeps the trained tokenizers between runs")
    add("--compare-every", type=int, default=50, help="the plain loop does one document in so many")
    return parser.parse_args()


def main() -> None:
    options = parse_arguments()
    prose = options.prose or [f"{options.share}/{pattern}" for pattern in PROSE]
    with tempfile.TemporaryDirectory() as folder:
        corpora = {
            kind: write_corpus(patterns, Path(folder, f"{kind}.jsonl"), options.megabytes)
            for kind, patterns in (("prose", prose), ("code", options.code))
        }
        print(", ".join(f"{corpus.megabytes:.0f} MB of {kind}" for kind, corpus in corpora.items()))
        corpora = {kind: corpus for kind, corpus in corpora.items() if corpus.texts}
        texts = cache(lambda: [t for c in corpora.values() for t in c.texts[1::TRAINING_EVERY]])
        trained = options.trained or Path(folder)
        trained.mkdir(parents=True, exist_ok=True)
        if options.tokenizer:
            styles = {options.tokenizer[1]: Style(*options.tokenizer)}
        else:
            known = Styles(trained, texts).by_name
            styles = {name: known[name]() for name in options.styles or known}
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
        print("| Tokenizer | Text | MB/s | Plain loop, MB/s | Ratio | Memory, MB |")
        print("|---" * 6 + "|")
        for name, style in styles.items():
            measure(name, style, corpora, options.compare_every)


if __name__ == "__main__":
    use_fastest_allocator()
    main()
