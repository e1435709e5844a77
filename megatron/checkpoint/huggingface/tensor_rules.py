"""How the rows of one of deepy's tensors are split among Hugging Face tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from megatron.config import ModelConfig

Split = Callable[[ModelConfig, int], list[list[range]]]
"""A function of the model and our tensor's row count, giving our rows for each of their tensors."""


def all_rows(model: ModelConfig, rows: int) -> list[list[range]]:
    return [[range(rows)]]


def halves(model: ModelConfig, rows: int) -> list[list[range]]:
    return [[range(rows // 2)], [range(rows // 2, rows)]]


def query_key_value(model: ModelConfig, rows: int) -> list[list[range]]:
    heads = (0, model.num_attention_heads, model.kv_heads, model.kv_heads)
    edges = accumulate(count * model.head_width for count in heads)
    return [[range(start, stop)] for start, stop in pairwise(edges)]


def head_by_head(model: ModelConfig, rows: int) -> list[list[range]]:
    """One tensor of q0 k0 v0 q1 k1 v1 ..."""
    third, width = rows // 3, model.head_width
    starts = (head + kind for head in range(0, third, width) for kind in (0, third, 2 * third))
    return [[range(start, start + width) for start in starts]]


@dataclass(frozen=True)
class Part:
    """A tensor of theirs: runs of the rows of ours, joined, and then perhaps transposed."""

    name: str
    runs: list[range]
    transposed: bool

    def shape(self, ours: tuple[int, ...]) -> tuple[int, ...]:
        shape = (sum(map(len, self.runs)), *ours[1:])
        return shape[::-1] if self.transposed else shape

    @cached_property
    def span(self) -> range:
        """The range of our rows from the first to the last that it holds."""
        return range(min(run.start for run in self.runs), max(run.stop for run in self.runs))

    def cut_from(self, ours: Tensor, first_row: int) -> Tensor:
        pieces = [ours[run.start - first_row : run.stop - first_row] for run in self.runs]
        joined = torch.cat(pieces) if len(pieces) > 1 else pieces[0]
        return joined.t() if self.transposed else joined


class Modules:
    """The Hugging Face modules that hold the weight and the bias of one of ours."""

    def __init__(self, *names: str, split: Split = all_rows, transposed: bool = False) -> None:
        self.names = names
        self.split = split
        self.transposed = transposed

    def parts(self, model: ModelConfig, prefix: str, kind: str, rows: int) -> list[Part]:
        return [
            Part(f"{prefix}{name}.{kind}", runs, self.transposed and kind == "weight")
            for name, runs in zip(self.names, self.split(model, rows), strict=True)
        ]


class EachExpert(Modules):
    """The modules for one of our stacked expert tensors. `{}` in a name is the expert's number."""

    def parts(self, model: ModelConfig, prefix: str, kind: str, rows: int) -> list[Part]:
        each = rows // model.moe_num_experts
        return [
            Part(
                f"{prefix}{name.format(expert)}.weight",
                [range(expert * each + run.start, expert * each + run.stop) for run in runs],
                self.transposed,
            )
            for expert in range(model.moe_num_experts)
            for name, runs in zip(self.names, self.split(model, each), strict=True)
        ]
