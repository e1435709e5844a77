"""The generated command reference."""

import sys

import pytest

from megatron.commands.reference import COLUMNS, PAGE, markdown
from tests.support.harness import ROOT


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="argparse's layout varies by release")
def test_the_page_is_current(monkeypatch):
    monkeypatch.setattr("sys.argv", [])
    monkeypatch.setenv("COLUMNS", COLUMNS)
    assert (ROOT / PAGE).read_text("utf-8") == markdown(), "run: make reference"
