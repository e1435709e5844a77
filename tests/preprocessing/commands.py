"""`deepy` commands, run in this process through the command line's own entry."""

import io
import json
import re
import shlex
import signal
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

from megatron.data import TokenFile
from megatron.launch.cli import main

BYTES = "--tokenizer-type CharLevelTokenizer --workers 1"


def deepy(command, said=None):
    """What it printed."""
    said = said or io.StringIO()
    with (
        redirect_stdout(said),
        redirect_stderr(said),
        mock.patch.object(signal, "signal"),  # pytest keeps its own handlers
        mock.patch.object(sys, "argv", []),
    ):
        main(shlex.split(command))
    return said.getvalue()


def refused(command, message):
    """It fails with that message, and changes no file under the working folder."""
    before, said = snapshot("."), io.StringIO()
    with pytest.raises(SystemExit, match="2"):
        deepy(command, said)
    assert re.search(message, said.getvalue()), said.getvalue()
    assert snapshot(".") == before


def snapshot(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {str(path): (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def write_texts(name, texts):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def documents(prefix):
    file = TokenFile(prefix)
    return [bytes(file[i].tolist()).decode() for i in range(len(file))]
