"""Importing the user's own modules and files, which the key `plugins` lists.

Only a user's config or command line imports a plugin. A checkpoint names those that it needs, so
that an error can say what to list.
"""

import hashlib
import importlib.util
import re
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError, field_validator

from megatron.config.registry import Spec, registries
from megatron.config.section import LocalPath, Section
from megatron.errors import UserError

PLUGINS = "plugins"


class PluginConfig(Section):
    """Plugins"""

    plugins: list[LocalPath] = []
    """Your own modules or `.py` files, which every rank imports before the config is checked. Paths
    are relative to the working folder. A file becomes the module of its own name, so it cannot be
    called `json.py`. You may move or rename a plugin between runs, because a checkpoint needs only
    the names that it registers."""

    @field_validator(PLUGINS, mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    def checksums(self) -> dict[str, str]:
        """The checksum of each plugin's source as it was imported, by module name."""
        return {name: _imported[name].checksum for name in map(_module_name, self.plugins)}


class _Plugin(NamedTuple):
    entry: str
    """The module or file, as `plugins` listed it."""
    file: Path
    checksum: str
    components: frozenset[str]
    """What importing it registered, as `mixer conv`."""


_imported: dict[str, _Plugin] = {}


def load_plugins(entries: Any, origin: str) -> None:
    """Import each module or file that this process has not imported yet."""
    try:
        config = PluginConfig(plugins=entries)
    except ValidationError:
        raise UserError(
            f"{origin}: {PLUGINS} takes module names and local files, as in [my_module, ./mine.py]"
        ) from None
    for entry in config.plugins:
        try:
            _load(entry)
        except UserError as error:
            raise UserError(f"{origin}: {PLUGINS}: {error}") from None


def plugins_of(specs: Iterable[Spec]) -> dict[str, str]:
    """The plugin that defines each spec which is not built in, as `{"mixer conv": "./conv.py"}`."""
    found = {}
    for spec in specs:
        name, module = f"{spec.kind} {spec.type}", type(spec).__module__
        if not spec.is_built_in():  # a script may register one without `plugins`
            listed = (plugin.entry for plugin in _imported.values() if name in plugin.components)
            found[name] = next(listed, module)
    return found


def require_plugins(needed: Mapping[str, str], location: str) -> None:
    """Raise unless every component of a checkpoint's `plugins_of` is registered, from any file."""
    missing = {name: entry for name, entry in needed.items() if name not in _components()}
    if missing:
        entries = ", ".join(dict.fromkeys(missing.values()))
        raise UserError(
            f"{location} needs the {' and the '.join(missing)}, from {entries}. A checkpoint never "
            f"imports code. If you trust that code, add `{PLUGINS}: [{entries}]` to your config or "
            "name it with --plugins, with the path that it has now."
        )


@contextmanager
def blaming_plugins() -> Iterator[None]:
    """Turn a crash in a plugin's config checks into one message with its file and line."""
    try:
        yield
    except (UserError, ValueError):
        raise
    except Exception as error:
        if place := plugin_line(error):
            raise UserError(f"{place}: {type(error).__name__}: {error}") from None
        raise


def plugin_line(error: BaseException) -> str | None:
    """The `file:line` at which an imported plugin raised an error, if one did."""
    return next(filter(None, (_last_line_in(error, name) for name in _imported)), None)


def _load(entry: str) -> None:
    name = _module_name(entry)
    file = Path(entry).resolve() if _is_file(entry) else None
    if known := _imported.get(name):
        if file and file != known.file and file.is_file() and _checksum([file]) != known.checksum:
            raise UserError(f"{entry} and {known.file} have the same name. Rename one.")
        return
    if str(Path.cwd()) not in sys.path:  # the `deepy` command does not start with it
        sys.path.append(str(Path.cwd()))
    importlib.invalidate_caches()
    if file and not file.is_file():
        raise UserError(f"there is no file {entry} (in {Path.cwd()}). Every host needs it.")
    before = _components()
    try:
        if file:
            _import_file(name, file)
        else:
            importlib.import_module(name)
    except (Exception, SystemExit) as error:
        for kind, registry in registries().items():  # so that a notebook can try again
            for key, spec in list(registry.items()):
                if f"{kind} {key}" not in before and spec.__module__ not in sys.modules:
                    del registry[key]
        raise UserError(_describe(error, entry)) from None
    files = _source_files(name)
    if not files:
        raise UserError(f"{entry} is a folder without __init__.py. Name a module or a .py file.")
    _imported[name] = _Plugin(entry, files[0], _checksum(files), _components() - before)


def _import_file(name: str, file: Path) -> None:
    """Import a file as the module `name`, unless that would hide another module."""
    if name in sys.modules:
        other = getattr(sys.modules[name], "__file__", None) or "a built-in module"
    else:
        other = getattr(importlib.util.find_spec(name), "origin", None)
        if other and Path(other).parent == Path.cwd():  # a copy that the config does not list
            other = None
    if other and Path(other).resolve() != file:
        raise UserError(f"it has the same name as {other}. Rename it.")
    if name in sys.modules:
        return
    spec = importlib.util.spec_from_file_location(name, file)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # Not through cached bytecode, which misses an edit that keeps the size and the second.
        exec(compile(file.read_bytes(), file, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise


def _describe(error: BaseException, entry: str) -> str:
    """An import's failure in one line, with the plugin's file and line."""
    if isinstance(error, SyntaxError) and error.lineno:
        return f"{error.filename}:{error.lineno}: {type(error).__name__}: {error.msg}"
    place = _last_line_in(error, entry)
    if not place and isinstance(error, ModuleNotFoundError):
        return f"there is no module {entry}. Install it, or give its file, as in ./my_file.py"
    kind = "" if isinstance(error, UserError) else f"{type(error).__name__}: "
    return f"{place or entry}: {kind}{error}"


def _last_line_in(error: BaseException, entry: str) -> str | None:
    """The innermost `file:line` of a traceback that is in a plugin's module or package."""
    package, place = _module_name(entry).partition(".")[0], None
    for frame, line in traceback.walk_tb(error.__traceback__):
        if str(frame.f_globals.get("__name__")).partition(".")[0] == package:
            place = f"{frame.f_code.co_filename}:{line}"
    return place


def _is_file(entry: str) -> bool:
    return not all(word.isidentifier() for word in entry.split(".")) or entry.endswith(".py")


def _module_name(entry: str) -> str:
    if not _is_file(entry):
        return entry
    if not entry.endswith(".py"):
        raise UserError(f"{entry!r} is neither a module's name nor a .py file")
    return re.sub(r"\W", "_", Path(entry).stem)


def _source_files(name: str) -> list[Path]:
    """A module's file, then those of the submodules that have been imported."""
    names = sorted(key for key in list(sys.modules) if f"{key}.".startswith(f"{name}."))
    files = (getattr(sys.modules[key], "__file__", None) for key in names)
    return [Path(file).resolve() for file in files if file]


def _checksum(files: list[Path]) -> str:
    sources = (file.read_bytes() for file in files if file.is_file())  # not those in a zip file
    return hashlib.sha256(b"".join(sources)).hexdigest()


def _components() -> frozenset[str]:
    return frozenset(f"{kind} {name}" for kind, names in registries().items() for name in names)
