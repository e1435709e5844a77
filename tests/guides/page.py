"""Runs a page of the manual as its reader would.

The page's code blocks are taken in order, by one bash that stops at the first failure:

- An `sh` block is run. A command that ends in the comment `# fails` must fail.
- A block whose first line is `# NAME.EXT` is saved as that file.
- A `text` block shows output, and each of its lines must occur in what the page's commands
  printed. Numbers and spacing may differ, and `...` stands for any text.
- A block after the line `<!-- not run: REASON -->` is left out. `test_docs.py` still parses it.
"""

import os
import re
import shlex
import signal
import subprocess
from contextlib import suppress
from typing import NamedTuple

from tests.support.harness import TIMEOUT

_BLOCK = re.compile(r"^(<!-- not run: .+? -->\n+)?```(\w*)\n(?s:(.*?))^```$", re.MULTILINE)
_FILE_NAME = re.compile(r"# (\S+\.\w+)\n")
_FAILS = re.compile(r" +# fails\b.*")
_NUMBER = re.compile(r"\d+(?:[.,:]\d+)*(?:e[-+]?\d+)?")


class Block(NamedTuple):
    language: str
    text: str

    @property
    def script(self):
        if self.language == "sh":
            return _FAILS.sub(" && { echo 'the command should have failed'; exit 1; }", self.text)
        if name := _FILE_NAME.match(self.text):
            return f"printf %s {shlex.quote(self.text)} > {shlex.quote(name[1])}\n"
        return ""


class Transcript:
    """What each `sh` block printed."""

    def __init__(self, outputs):
        self._outputs = outputs

    def __str__(self):
        return "".join(f"\n$ {commands}{output}" for commands, output in self._outputs)

    def of(self, words):
        """The output of the one block whose commands contain these words."""
        [output] = (output for commands, output in self._outputs if words in commands)
        return output

    def lacks(self, shown):
        """The shown lines that no command printed."""
        printed = _without_numbers("".join(output for _, output in self._outputs))

        def was_printed(line):
            parts = (re.escape(_without_numbers(part)) for part in line.split("..."))
            return re.search(".*".join(parts), printed)

        return [line for line in shown.splitlines() if not was_printed(line)]


def _without_numbers(text):
    return re.sub(r"[ \t]", "", _NUMBER.sub("0", text))


def blocks_of(page, not_run=False):
    """The blocks that are run, or else those that are left out."""
    found = _BLOCK.findall(page.read_text("utf-8"))
    return [Block(language, text) for mark, language, text in found if bool(mark) == not_run]


def start_here(*command, **options):
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, **options)


def run_page(page, folder, environment, start=start_here):
    """Run the page in `folder`. `start` starts bash, and takes the options of `Popen`."""
    blocks = blocks_of(page)
    records = folder.with_name(f"{folder.name}-output")
    records.mkdir()
    script = "set -eo pipefail\n"
    for index, block in enumerate(blocks):
        script += f"exec >>{shlex.quote(str(records / str(index)))} 2>&1\n{block.script}"
    (records / "page.sh").write_text(f"{script}true\n", "utf-8")

    bash = start("bash", records / "page.sh", cwd=folder, env=environment, start_new_session=True)
    try:
        with suppress(subprocess.TimeoutExpired):
            bash.communicate(timeout=TIMEOUT)
    finally:
        with suppress(ProcessLookupError):  # what a failed page left in the background
            os.killpg(bash.pid, signal.SIGKILL)
    transcript = Transcript(
        [
            (block.text, path.read_text("utf-8"))
            for index, block in enumerate(blocks)
            if block.language == "sh" and (path := records / str(index)).exists()
        ]
    )
    print(transcript)
    assert bash.wait() == 0, f"a command of {page.name} failed; its output is the last one shown"
    shown = "".join(block.text for block in blocks if block.language == "text")
    lacking = transcript.lacks(shown)
    assert not lacking, f"{page.name} shows lines that no command printed: {lacking}"
    return transcript
