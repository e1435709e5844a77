"""Write a small classification set: the standard library's docstrings, labelled by package."""

import argparse
import ast
import json
import sys
import sysconfig
import zlib
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from megatron.errors import exit_on_user_error
from megatron.storage.outputs import OutputFile, add_overwrite_flag

PACKAGES = ("asyncio", "email", "http", "importlib", "logging", "unittest", "urllib", "xml")
HELD_OUT_ONE_IN = 5


def docstrings(package: str) -> Iterator[str]:
    for path in sorted(Path(sysconfig.get_path("stdlib"), package).rglob("*.py")):
        if path.parent.name == "test" or path.parent.parent.name == "test":
            continue
        for node in ast.walk(ast.parse(path.read_bytes())):
            kinds = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
            if isinstance(node, kinds) and (text := ast.get_docstring(node)):
                yield text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets train.jsonl and valid.jsonl")
    add_overwrite_flag(parser)
    arguments = parser.parse_args()
    # By text, so that none is in both sets.
    labels = {text: package for package in PACKAGES for text in docstrings(package)}
    sets: dict[str, list[str]] = {"train": [], "valid": []}
    for text in labels:
        sets["train" if zlib.crc32(text.encode()) % HELD_OUT_ONE_IN else "valid"].append(text)
    for name, texts in sets.items():
        path = arguments.folder / f"{name}.jsonl"
        lines = (json.dumps({"text": text, "label": labels[text]}) for text in texts)
        OutputFile(path, "folder", arguments.overwrite).write(lines)
        commonest = max([labels[text] for text in texts].count(package) for package in PACKAGES)
        print(f"{path}: {len(texts):,} examples, {commonest / len(texts):.1%} in the largest class")


if __name__ == "__main__":
    with exit_on_user_error():
        main()
