"""A sandboxed chat template, which reports where each message lies in the text that it renders.

The template's outermost loops and its `{% generation %}` blocks are compiled to yield an event
between the chunks of text. One pass therefore gives the text and all positions.
"""

import json
import uuid
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from itertools import accumulate
from types import BuiltinMethodType
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2 import ext, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, SecurityError
from jinja2.utils import Namespace

from megatron.tokenizer.messages import Message

Span = tuple[int, int]

_MARK = "generation_mark"  # a variable, whose text is put on both sides of each block
_BLOCK_EDGE, _LOOP_END = True, False
# Jinja collects the output of these in a string, so no event can be yielded from inside them.
_BUFFERED = (nodes.Macro, nodes.AssignBlock, nodes.FilterBlock, nodes.CallBlock)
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
    """A sandbox for untrusted templates, with the filters and functions that Hugging Face has.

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


class Rendered(NamedTuple):
    text: str
    turns: dict[int, Span]
    """The span that the template's loop wrote for each message, by the message's index."""
    marks: list[Span]
    """The `{% generation %}` blocks."""


class CompiledTemplate:
    def __init__(self, source: str) -> None:
        sandbox = ChatSandbox(_Generation)
        sandbox.code_generator_class = _EventGenerator
        tree = sandbox.parse(source)
        self.names = {name.name for name in tree.find_all(nodes.Name)}
        self._buffers_marks = any(
            event.node.value is _BLOCK_EDGE  # type: ignore[attr-defined]
            for block in tree.find_all(_BUFFERED)
            for event in block.find_all(nodes.ExprStmt)
        )
        tree.body = list(_with_loop_events(tree.body))
        self._template = sandbox.from_string(tree.set_environment(sandbox))  # type: ignore[arg-type]
        self._defaults = sandbox.globals | {
            "add_generation_prompt": False,
            "tools": None,
            "documents": None,
            _MARK: "",
        }

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> Rendered:
        """Render messages. A failing template raises `ValueError`."""
        rendered = self._render(messages, variables)
        if not self._buffers_marks:
            return rendered
        mark = uuid.uuid4().hex
        parts = self._render(messages, {**variables, _MARK: mark}).text.split(mark)
        if "".join(parts) != rendered.text:  # a filter such as `trim` saw the marks
            return rendered._replace(marks=[])
        return rendered._replace(marks=_pairs(list(accumulate(map(len, parts[:-1])))))

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> Rendered:
        values = {**self._defaults, **variables, "messages": list(messages)}
        template = self._template
        context = Context(template.environment, values, None, template.blocks)
        indices = {id(message): index for index, message in enumerate(messages)}
        parts: list[str] = []
        turns: dict[int, Span] = {}
        edges: list[int] = []
        length = start = 0
        turn = None
        try:
            chunk: Any
            for chunk in template.root_render_func(context):
                if type(chunk) is not tuple:
                    parts.append(chunk)
                    length += len(chunk)
                elif chunk[0] is _BLOCK_EDGE:
                    edges.append(length)
                else:
                    # Of several loops over the messages, the one that writes most shows the turn.
                    if turn is not None and length - start > (
                        turns[turn][1] - turns[turn][0] if turn in turns else 0
                    ):
                        turns[turn] = start, length
                    turn, start = indices.get(id(chunk[0])), length
            return Rendered("".join(parts), turns, _pairs(edges))
        except Exception as error:  # a template's expressions raise what Python's do
            raise ValueError(f"the chat template fails on it ({error!s:.200})") from None


def _pairs(edges: list[int]) -> list[Span]:
    return list(zip(edges[::2], edges[1::2], strict=False)) if edges else []


class _EventGenerator(CodeGenerator):
    """A compiler that yields an event for `ExprStmt`, which only the `do` extension can write."""

    def visit_ExprStmt(self, node: nodes.ExprStmt, frame: Frame) -> None:
        if frame.buffer is None:
            self.writeline("yield (", node)
            self.visit(node.node, frame)
            self.write(",)")
        else:
            self.writeline("pass", node)


class _Generation(ext.Extension):
    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        edge = [nodes.ExprStmt(nodes.Const(_BLOCK_EDGE)), nodes.Output([nodes.Name(_MARK, "load")])]
        return nodes.Scope([*edge, *body, *edge]).set_lineno(line)


def _with_loop_events(body: list[nodes.Node]) -> Iterator[nodes.Node]:
    for node in body:
        yield node
        if isinstance(node, nodes.For):
            if isinstance(node.target, nodes.Name) and node.find(nodes.Output):
                event = nodes.ExprStmt(_loop_item(node, node.target.name))
                node.body.insert(0, event.set_lineno(node.lineno))
                yield nodes.ExprStmt(nodes.Const(_LOOP_END)).set_lineno(node.lineno)
        elif isinstance(node, nodes.If):
            for branch in (node, *node.elif_):
                branch.body = list(_with_loop_events(branch.body))
            node.else_ = list(_with_loop_events(node.else_))
        elif isinstance(node, nodes.With | nodes.Scope):
            node.body = list(_with_loop_events(node.body))


def _loop_item(loop: nodes.For, variable: str) -> nodes.Expr:
    """The loop's variable, or `messages[i]` in a loop like `for i in range(messages|length)`."""
    item = nodes.Name(variable, "load")
    if isinstance(loop.iter, nodes.Call) and loop.iter.node == nodes.Name("range", "load"):
        for each in loop.iter.find_all(nodes.Name):
            if (element := nodes.Getitem(each, item, "load")) in loop.find_all(nodes.Getitem):
                return element
    return item
