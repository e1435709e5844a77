"""Prompts from a file, or from the keyboard."""

import sys
from collections.abc import Iterator
from pathlib import Path

from megatron.errors import UserError


def read_prompts(name: str | None, prompt_end: str) -> list[str]:
    if name is None:
        raise UserError("text_gen_type: input-file needs sample_input_file, or the flag -i")
    try:
        prompts = _split(Path(name).read_text("utf-8-sig"), prompt_end)
    except OSError as error:
        raise UserError(f"sample_input_file: cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise UserError(
            f"sample_input_file: byte {error.start} of {name} is not UTF-8. Save the file as UTF-8."
        ) from None
    if not prompts:
        raise UserError(f"sample_input_file: {name} holds no prompt. Write one on each line.")
    return prompts


def ask_for_prompts(prompt_end: str) -> Iterator[str]:
    """Yield the prompts that the user types, until the input ends."""
    while typed := _read_typed(prompt_end):
        yield from _split(typed, prompt_end)
    print(flush=True)


def _split(text: str, prompt_end: str) -> list[str]:
    return [prompt for piece in text.split(prompt_end) if (prompt := piece.strip())]


def _read_typed(prompt_end: str) -> str:
    """Lines up to one with `prompt_end`, or to the end of the input."""
    print("Context prompt >>> ", end="", flush=True)
    typed = ""
    while prompt_end not in typed and (line := sys.stdin.buffer.readline()):
        typed += line.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")
    return typed
