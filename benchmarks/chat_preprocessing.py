"""Compare `deepy preprocess-chat` with `datasets.map` and `apply_chat_template`, on the same cores.

The peer is batched, renders each conversation once, and writes only ids: it finds no answers.
Both sides are timed in this process after their imports, from the tokenizer's files and the input
file to the written output. The clock is CPU time, children included, and the ids must be equal.
"""

import argparse
import contextlib
import io
import json
import os
import random
import shutil
import sys
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

os.environ["TOKENIZERS_PARALLELISM"] = "false"

import datasets
from allocator import use_fastest_allocator
from transformers import AutoTokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from megatron.commands.data.preprocess import main_chat
from megatron.data.files.token_file import TokenFile

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def source_text() -> str:
    """Prose and code: the sources of `torch.nn` and `sympy`, with runs of spaces closed up."""
    packages = Path(sysconfig.get_path("purelib"))
    paths = [*sorted(packages.glob("torch/nn/**/*.py")), *sorted(packages.glob("sympy/**/*.py"))]
    lines = (line.strip() for path in paths for line in path.read_text("utf-8").splitlines())
    return "\n".join(filter(None, lines))


def conversations(text: str, messages: int, characters: int, total: int) -> Iterator[Any]:
    """Each answer has about `characters`, and each question a third of that."""
    draw, at = random.Random(0), 0
    for _ in range(total // (messages * characters * 2 // 3)):
        turns = []
        for turn in range(messages):
            size = int(draw.uniform(0.5, 1.5) * characters / (1 if turn % 2 else 3))
            at = (at + size) % (len(text) - 2 * characters)
            content = "A " + text[at : at + size].replace("think>", "")
            turns.append({"role": "assistant" if turn % 2 else "user", "content": content})
        yield {"messages": turns}


def ours(source: Path, tokenizer: Path, workers: int) -> TokenFile:
    prefix = Path(tempfile.mkdtemp(dir=source.parent), "p")
    flags = ["--input", source, "--jsonl-keys", "messages", "--output-prefix", prefix]
    flags += ["--tokenizer-path", tokenizer, "--workers", workers]
    with contextlib.redirect_stdout(io.StringIO()):
        main_chat(list(map(str, flags)))
    return TokenFile(f"{prefix}_messages_document")


def peer(source: Path, folder: Path, workers: int) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(folder, model_max_length=sys.maxsize)
    data = datasets.Dataset.from_json(str(source), cache_dir=tempfile.mkdtemp(dir=source.parent))
    return data.map(
        lambda batch: {"ids": tokenizer.apply_chat_template(batch, return_dict=False)},
        input_columns="messages",
        batched=True,
        remove_columns="messages",
        features=datasets.Features(ids=datasets.List(datasets.Value("int32"))),
        num_proc=workers if workers > 1 else None,
        new_fingerprint="ids",  # or it would hash the tokenizer
    )


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    before = sum(os.times()[:4])
    result = function(*arguments)
    return sum(os.times()[:4]) - before, result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--templates", nargs="*", type=Path, default=[], help="Jinja files, besides the model's")
    add("--shapes", nargs="+", default=["2x1500", "8x600", "64x150"], help="MESSAGESxCHARACTERS")
    add("--megabytes", type=float, default=20, help="of text in each input")
    add("--workers", type=int, default=1)
    add("--without-peer", action="store_true")
    arguments = parser.parse_args()
    datasets.disable_progress_bars()
    text, total, workers = source_text(), int(arguments.megabytes * 1e6), arguments.workers
    with tempfile.TemporaryDirectory() as name:
        source, tokenizer = Path(name, "chats.jsonl"), Path(name, "tokenizer")
        AutoTokenizer.from_pretrained(MODEL).save_pretrained(tokenizer)
        for template in [None, *arguments.templates]:
            if template:
                shutil.copy(template, tokenizer / "chat_template.jinja")
            for shape in arguments.shapes:
                messages, characters = map(int, shape.split("x"))
                lines = list(map(json.dumps, conversations(text, messages, characters, total)))
                source.write_text("\n".join(lines))
                seconds, written = timed(ours, source, tokenizer, workers)
                row = f"{template.stem if template else 'SmolLM2':16} {shape:>8}: "
                row += f"{len(lines) / seconds:7,.0f} conversations a CPU second, "
                row += f"{1e6 * seconds / len(lines) / messages:5.1f} us a message"
                if not arguments.without_peer:
                    their_seconds, data = timed(peer, source, tokenizer, workers)
                    for number in range(0, len(lines), 20):
                        if written[number].tolist() != data[number]["ids"]:
                            sys.exit(f"{row}\nthe ids of conversation {number + 1} differ")
                    row += (
                        f"; peer {len(lines) / their_seconds:6,.0f}: {their_seconds / seconds:.1f}x"
                    )
                print(row, flush=True)


if __name__ == "__main__":
    use_fastest_allocator()
    main()
