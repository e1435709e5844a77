"""The Jinja sandbox for chat templates, which are untrusted code."""

import json
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2 import ext
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

_DICT_ATTRIBUTES = frozenset(dir(dict))
# Jinja's sandbox allows each of these. `str.format` is not among them: it needs Jinja's guard.
_SAFE_ATTRIBUTES: dict[type, frozenset[str]] = {
    dict: frozenset({"get", "items", "keys", "values"}),
    str: frozenset(
        {"startswith", "endswith", "strip", "lstrip", "rstrip", "split", "replace", "capitalize"}
    ),
    LoopContext: frozenset({"first", "last", "index", "index0", "length", "previtem", "nextitem"}),
}


class ChatSandbox(ImmutableSandboxedEnvironment):
    """Jinja with the settings, filters and functions that Hugging Face's chat templates expect.

    Jinja's checks take most of a template's time. The overrides skip them for the common
    look-ups and calls whose result is known, and leave all others to Jinja.
    """

    def __init__(self, *extensions: type[ext.Extension]) -> None:
        super().__init__(
            trim_blocks=True, lstrip_blocks=True, extensions=[*extensions, ext.loopcontrols]
        )
        self.filters["tojson"] = _to_json
        self.globals |= {
            "raise_exception": _raise,
            "strftime_now": lambda form: datetime.now().strftime(form),
            # Functions in place of the classes, whose methods the sandbox does not guard.
            "dict": lambda *pairs, **entries: dict(*pairs, **entries),
            "namespace": lambda *pairs, **entries: _Namespace(dict(*pairs, **entries)),
        }

    def getattr(self, obj: Any, attribute: str) -> Any:
        kind = type(obj)
        if kind is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if attribute in _SAFE_ATTRIBUTES.get(kind, ()):
            return getattr(obj, attribute)
        if kind is _Namespace and attribute in (entries := _entries(obj)):
            return entries[attribute]
        return super().getattr(obj, attribute)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        kind = type(function)
        if kind is Macro or (kind is BuiltinMethodType and type(function.__self__) in (str, dict)):
            # Jinja's generated code passes these two for functions that take the context.
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            if kind is Macro:
                return function(context.eval_ctx, *args, **kwargs)
            return function(*args, **kwargs)
        return super().call(context, function, *args, **kwargs)


class _Namespace(Namespace):
    """A namespace with no names that start with an underscore, which Python itself would call."""

    def __init__(self, entries: dict[str, Any]) -> None:
        super().__init__()
        for name, value in entries.items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace may not hold {name}")
        _entries(self)[name] = value


def _entries(namespace: Namespace) -> dict[str, Any]:
    return object.__getattribute__(namespace, "_Namespace__attrs")


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """The `tojson` filter, without the HTML escapes of Jinja's own."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
