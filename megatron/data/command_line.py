"""What the scripts in tools/datasets share."""

import argparse
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from megatron.data.json_lines import MAX_LINE_MIB
from megatron.errors import UserError, exit_on_user_error


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, not {text!r}")
    return int(text)


def corpus_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser with the flags that say what to read."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument(
        "--input",
        required=True,
        help="JSON Lines files, plain or .zst, .gz or .xz, separated by commas",
    )
    parser.add_argument(
        "--jsonl-keys", nargs="+", default=["text"], help="the fields to read (default: text)"
    )
    parser.add_argument(
        "--max-line-mib",
        type=positive_int,
        default=MAX_LINE_MIB,
        help="the largest document; tokenizing can take 200 times its size in memory "
        "(default: %(default)s)",
    )
    return parser


@contextmanager
def writing_output(name: object) -> Iterator[None]:
    """Wrap a script's body: a failure is one message, and a signal lets it clear up first."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda received, _frame: sys.exit(128 + received))
    with exit_on_user_error():
        try:
            yield
        except OSError as error:
            raise UserError(f"cannot write {name}: {error}") from None
