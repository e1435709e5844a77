"""What the manual shows: its commands parse, its configs pass the checks, and its links resolve."""

import re
import shlex
from argparse import ArgumentParser
from functools import partialmethod
from pathlib import Path

import pytest

from megatron.config import Config, Settings
from megatron.config.parsing.command_line import settings_from
from megatron.config.parsing.reader import read_files
from megatron.config.root import check_before_loading
from megatron.installation import shipped_configs
from megatron.launch import cli
from megatron.launch.commands import TOOLS
from tests.guides.page import blocks_of
from tests.support.harness import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
BLOCK = re.compile(r"^```([\w{}-]*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


class Parsed(Exception):
    """Ends a command once it has read its arguments."""


def blocks(page, *languages):
    """Of the tutorial and the guides, only the blocks that tests/guides/ does not run."""
    is_run = page.name == "tutorial.md" or page.parent.name == "guides"
    found = blocks_of(page, not_run=True) if is_run else BLOCK.findall(page.read_text("utf-8"))
    return [body for kind, body in found if kind in languages]


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


def tool_of(script):
    """The command that a script of the checkout stands for, if any."""
    source = (ROOT / script).read_text("utf-8")
    imported = (":".join(pair) for pair in re.findall(r"from (\S+) import (\w+)", source))
    names = {tool.main: name for name, tool in TOOLS.items()}
    return next((names[each] for each in imported if each in names), None)


def commands(page):
    """The words after `deepy`, for each command line of the page that is or stands for one."""
    text = "".join(blocks(page, "", "sh", "bash")).replace("\\\n", " ")
    for line in re.split(r"\n|&&", text.replace("$SLURM_ARRAY_TASK_ID", "0")):
        if match := re.search(
            r"(?:^\s*(deepy)|python (\w\S*\.py)|(deepy)\.sbatch) (.*)", line + " "
        ):
            script, words = match[2], shlex.split(match[4], comments=True)
            if script in ("train.py", "generate.py", "eval.py", "predict.py"):
                yield [script, *words]
            elif script in (None, "deepy.py"):
                yield words
            elif not script.startswith("benchmarks") and (tool := tool_of(script)):
                yield [tool, *words]


def check(settings):
    """A fragment is completed with a model that the manual's layouts divide."""
    if settings.values.get("load") and not settings.describes_model:
        check_before_loading(settings)
        return
    model = {"num_layers": 16, "hidden_size": 4096, "num_attention_heads": 64}
    model |= {"max_position_embeddings": 2**17, "save": "checkpoints"}
    Config.from_settings(settings.with_defaults(model, "the test"))


def stop_after(monkeypatch, *methods):
    def parse_and_stop(parser, parse, *words):
        parse(parser, *words)
        raise Parsed

    for method in methods:
        stopping = partialmethod(parse_and_stop, getattr(ArgumentParser, method))
        monkeypatch.setattr(ArgumentParser, method, stopping)


@each_page
def test_the_commands_parse(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [])
    Path("configs").symlink_to(ROOT / "configs")

    def check_and_stop(arguments, *_):
        # The reader's own files are empty here.
        shipped = {name.lower() for name in shipped_configs()}
        names = [name for name in arguments.configs if not name.startswith("configs/")]
        for name in (name for name in names if name.lower() not in shipped):
            if name == "config.json":
                Path(name).write_text('{"model_type": "llama"}')
                continue
            assert name.endswith(".yml") or name == "...", f"there is no shipped config {name}"
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name if name.endswith(".yml") else f"{name}.yml").touch()
        arguments.conf_dir = ""
        check(settings_from(arguments))
        raise Parsed

    monkeypatch.setattr("megatron.config.parsing.command_line.settings_from", check_and_stop)
    Path("my_train.py").touch()
    for words in commands(page):
        print("deepy", *words)
        with monkeypatch.context() as patch, pytest.raises(Parsed):
            if words[0] in TOOLS:
                stop_after(patch, "parse_args", "parse_intermixed_args")
            cli.main(words)


def test_the_commands_are_found():
    found = [words[0] for words in commands(ROOT / "docs/reference/sweeps.md")]
    assert found == ["sweep", "sweep"]
    assert tool_of("tools/ckpts/convert_neox_to_hf.py") == "export"


@each_page
def test_the_configs_pass_the_checks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)  # for the plugins in examples/
    for block in blocks(page, "yaml"):
        is_lm_evals = "dataset_path:" in block
        if is_lm_evals or page.name == "extending.md":  # test_extending.py runs that page
            continue
        (path := tmp_path / "shown.yml").write_text(block, "utf-8")
        settings = read_files([path])
        if "random_blocks" in settings.values:  # an entry of a block
            keys = {"sparsity_config": settings.values, "num_layers": 2}
            settings = Settings().updated(keys, page.name)
        check(settings)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_the_links_resolve(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+://)([^)\s]+)\)", prose(page)):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken
