"""A compiled chat template, which reports where each message lies in the text that it renders.

The template's outermost loops and its `{% generation %}` blocks are compiled to yield an event
between the chunks of text. One pass therefore gives the text and all positions.
"""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from jinja2 import ext, nodes
from jinja2.compiler import CodeGenerator, Frame
from jinja2.parser import Parser
from jinja2.runtime import Context

from megatron.tokenizer.messages import Message
from megatron.tokenizer.sandbox import ChatSandbox

Span = tuple[int, int]

_MARK = "generation_mark"  # a variable, whose text is put on both sides of each block
_BLOCK_EDGE, _LOOP_END = True, False
# Jinja collects the output of these in a string, so no event can be yielded from inside them.
_BUFFERED = (nodes.Macro, nodes.AssignBlock, nodes.FilterBlock, nodes.CallBlock)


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
