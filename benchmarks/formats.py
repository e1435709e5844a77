"""Time `deepy preprocess` on each input format, beside `load_dataset(...).map(tokenizer)`.

Both run on one core with GPT-2's tokenizer, from the interpreter's start. The peer is given a part
of the corpus, since it is slow, and its rate leaves out its imports. The token ids are compared.
"""

import argparse
import csv
import gzip
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import pyarrow as pa
from huggingface_hub import hf_hub_download
from pyarrow import feather, parquet

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from allocator import use_fastest_allocator

from megatron.data.files.token_file import TokenFile
from megatron.preprocessing.files import matching
from megatron.storage.outputs import file_checksum

DEEPY = Path(__file__).resolve().parents[1] / "deepy.py"

# The peer at its best: batches, the Rust tokenizer without offsets, and no attention masks.
_PEER = """
import json, sys, time
import datasets, tokenizers
datasets.disable_progress_bars()
path, tokenizer_file, cache, builder, options = sys.argv[1:]
encode = tokenizers.Tokenizer.from_file(tokenizer_file).encode_batch_fast
started = time.perf_counter()
if builder == "save_to_disk":
    texts = datasets.load_from_disk(path)
else:
    files = path + "/**" if builder == "text" else path
    options = {"data_files": files, "cache_dir": cache, "split": "train", **json.loads(options)}
    texts = datasets.load_dataset(builder, **options)
tokenize = lambda batch: {"ids": [each.ids for each in encode(batch["text"])]}
ids = texts.map(tokenize, batched=True, remove_columns=texts.column_names)
print(time.perf_counter() - started, sum(map(sum, ids["ids"])))
"""


def write_lines(texts: list[str], path: Path) -> None:
    lines = (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    path.write_text("".join(lines), "utf-8")


def write_array(texts: list[str], path: Path) -> None:
    records = [{"id": number, "text": text} for number, text in enumerate(texts)]
    path.write_text(json.dumps(records, indent=2, ensure_ascii=False), "utf-8")


def write_table(texts: list[str], path: Path) -> None:
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "wt", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, delimiter="\t" if path.suffix == ".tsv" else ",")
        writer.writerows([("id", "text"), *enumerate(texts)])


def write_saved(texts: list[str], path: Path) -> None:
    import datasets

    datasets.disable_progress_bars()
    datasets.Dataset.from_dict({"text": texts}).save_to_disk(path)


def write_files(texts: list[str], path: Path) -> None:
    for number, text in enumerate(texts):
        file = path / f"{number // 100:05}" / f"{number:07}.py"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, "utf-8")


# For each input's name: its writer, and the peer's builder and options.
FORMATS: dict[str, tuple[Callable[[list[str], Path], object], str, dict[str, str]]] = {
    "a.jsonl": (write_lines, "json", {}),
    "array.json": (write_array, "json", {}),
    "a.csv": (write_table, "csv", {}),
    "a.tsv": (write_table, "csv", {"sep": "\t"}),
    "a.csv.gz": (write_table, "csv", {}),
    "a.parquet": (lambda t, path: parquet.write_table(pa.table({"text": t}), path), "parquet", {}),
    "a.feather": (lambda t, path: feather.write_feather(pa.table({"text": t}), path), "arrow", {}),
    "save_to_disk": (write_saved, "save_to_disk", {}),
    "source_files": (write_files, "text", {"sample_by": "document"}),
}


def texts_in(patterns: list[str], megabytes: float) -> list[str]:
    """The documents of JSON Lines, or else whole files, up to a total size."""
    texts, size = [], 0
    for path in (path for pattern in patterns for path in matching(pattern)):
        content = path.read_text("utf-8", "replace")
        is_lines = path.suffix == ".jsonl"
        lines = filter(None, content.split("\n"))
        for text in (json.loads(line)["text"] for line in lines) if is_lines else [content]:
            if text := text.replace("\r", "").replace("\0", "").strip("\ufeff \t\n\f"):
                texts.append(text)
                size += len(text.encode())
            if size >= megabytes * 1e6:
                return texts
    return texts


def megabytes_of(texts: list[str]) -> float:
    return sum(len(text.encode()) for text in texts) / 1e6


def preprocess(path: Path, tokenizer_file: str) -> tuple[float, float]:
    """The seconds on the clock, and of CPU time."""
    command = [sys.executable, DEEPY, "preprocess", "--input", path, "--workers", "1"]
    command += ["--output-prefix", path.with_name("out"), "--overwrite"]
    command += ["--tokenizer-type", "HFTokenizer", "--vocab-file", tokenizer_file]
    started, before = time.perf_counter(), sum(os.times()[2:4])
    subprocess.run(list(map(str, command)), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - started, sum(os.times()[2:4]) - before


def peer(path: Path, tokenizer_file: str) -> tuple[float, int]:
    """The seconds, and the sum of all ids."""
    _, builder, options = FORMATS[path.name]
    arguments = [path, tokenizer_file, path.with_name("cache"), builder, json.dumps(options)]
    offline = {"HF_HUB_OFFLINE": "1", "TOKENIZERS_PARALLELISM": "false"}
    command = [sys.executable, "-c", _PEER, *map(str, arguments)]
    seconds, total = subprocess.check_output(command, env=os.environ | offline).split()
    return float(seconds), int(total)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    sources = [f"{sysconfig.get_path('purelib')}/**/*.py"]
    add("--text", nargs="+", default=sources, help="globs of text files or of JSON Lines")
    add("--megabytes", type=float, default=200, help="the most text to use")
    add("--peer-share", type=float, default=0.05, help="the part that the peer does; 0 for none")
    add("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    arguments = parser.parse_args()
    tokenizer_file = hf_hub_download("openai-community/gpt2", "tokenizer.json")
    texts = texts_in(arguments.text, arguments.megabytes)
    step = round(1 / arguments.peer_share) if arguments.peer_share else 0
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    size, checksums = megabytes_of(texts), set()
    print(f"{len(texts):,} documents, {size:.0f} MB\n")
    print("| Input | MB/s | MB a CPU second | `datasets`, MB/s | Ratio |\n|---|--:|--:|--:|--:|")
    for name in arguments.formats:
        with tempfile.TemporaryDirectory() as folder:
            path, prefix = Path(folder, name), Path(folder, "out_text_document")
            FORMATS[name][0](texts, path)
            seconds, cpu_seconds = preprocess(path, tokenizer_file)
            checksums.add(file_checksum(prefix.with_suffix(".bin")))
            if len(checksums) > 1:
                sys.exit(f"{name} gives other tokens than the formats before it")
            compared = "|"
            if step:
                shutil.rmtree(path, ignore_errors=True)
                FORMATS[name][0](texts[::step], path)
                (peer_seconds, total), ours = peer(path, tokenizer_file), TokenFile(prefix)
                if total != sum(int(ours[n].sum()) for n in range(0, len(ours), step)):
                    sys.exit(f"{name}: the ids differ from those of datasets")
                rate = megabytes_of(texts[::step]) / peer_seconds
                compared = f"{rate:.2f} | {size / seconds / rate:.0f}x"
        print(
            f"| {name} | {size / seconds:.1f} | {size / cpu_seconds:.1f} | {compared} |", flush=True
        )


if __name__ == "__main__":
    use_fastest_allocator()
    main()
