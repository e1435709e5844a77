"""Module paths that the launcher keeps as strings, which no linter follows when a file moves."""

import importlib.util
import re
from pkgutil import resolve_name

import pytest

from megatron.launch.commands import COMMANDS, TOOLS
from megatron.launch.node import process_monitor as responder
from tests.support.harness import ROOT


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_functions_exist(name):
    command = COMMANDS[name]
    paths = filter(None, [command.function, command.checked_by, command.before_launch])
    assert all(callable(resolve_name(path)) for path in paths)


@pytest.mark.parametrize("name", TOOLS)
def test_a_tools_function_exists(name):
    assert callable(resolve_name(TOOLS[name].main))


def test_each_process_that_the_launcher_starts_has_a_main():
    source = "".join(path.read_text() for path in (ROOT / "megatron/launch").rglob("*.py"))
    modules = set(re.findall(r'entry\.command\("(\w+)"', source))
    assert modules == {"agent", "fork_server", "worker"}
    assert all(callable(resolve_name(f"megatron.launch.node.{name}:main")) for name in modules)


@pytest.mark.parametrize(
    "module", [*responder._COMPILERS, *responder._LONG_IN_PYTHON, *responder._LONG_IN_NATIVE_CODE]
)
def test_what_the_watchdog_looks_for_on_a_stack_exists_and_is_not_ours(module):
    package = module.partition(".")[0]
    assert package != "megatron"
    pytest.importorskip(package)
    assert importlib.util.find_spec(module)
