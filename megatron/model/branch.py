"""The base classes of a block's two branches: the token mixer and the feed-forward layer."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from megatron.config import ModelConfig
from megatron.model.context import Context
from megatron.mpu import Mesh, RowParallelLinear, ShardedModule, TensorParallel

Wrapper = Callable[[Callable], Callable]
"""A decorator of methods, such as `torch.compile`."""


@dataclass(frozen=True)
class LayerArgs:
    """What a spec's `build` is given."""

    config: ModelConfig
    index: int
    """The block's number in the whole model."""
    parallel: TensorParallel
    """The tensor-parallel setting for linear layers. After `__init__`, read `self.parallel`."""
    mesh: Mesh
    seed: int = 0
    seq_length: int | None = None


class Branch(ShardedModule):
    """A residual branch of a block. Only `forward` is required."""

    def __init__(self, args: LayerArgs) -> None:
        super().__init__()
        self.parallel = args.parallel
        self.use_cache = False
        self.layer_past: Any = None

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """Map the normed [tokens, hidden] input to an output of that shape.

        The batch's rows lie end to end. Under sequence parallelism `x` is this rank's share: a
        `ColumnParallelLinear` all-gathers the tokens, and a `RowParallelLinear` scatters them.
        This method is compiled, so anything that differs between blocks belongs in `prepare`.
        """
        return self.output_layer(self.features(x, context))

    def prepare(self, context: Context) -> Any:
        """Compute `context.prepared` for `forward`. It runs before each pass, uncompiled."""

    def new_state(self) -> Any:
        """Return an empty, mutable decoding state for one batch, for the feature `decoding`.

        `forward` finds it in `context.state`, and updates it. The first pass has the prompts,
        padded on the right, and must store each row's state after its `context.lengths` tokens.
        Each later pass has one new token a row, and `context.continues` is true.
        """

    def features(self, x: Tensor, context: Context) -> Tensor:
        """The input of `output_layer`.

        Define those two instead of `forward`, and under `gpt_j_residual` the block's branches
        share one all-reduce.
        """
        raise NotImplementedError

    @property
    def output_layer(self) -> RowParallelLinear:
        raise NotImplementedError(f"{type(self).__name__} defines features, but no output_layer")

    def wrap_parts(self, wrap: Wrapper) -> None:
        """Wrap any methods that run outside the block's compiled graphs."""

    def own_context(self, context: Context) -> Context:
        """The copy of the context that `forward` takes."""
        own = copy.copy(context)
        if self.use_cache and not context.continues:
            self.layer_past = self.new_state()
        own.state = self.layer_past
        own.prepared = self.prepare(own)
        return own


class Mixer(Branch):
    """A token mixer, such as attention. It must be causal.

    With the feature `documents`, nothing may pass a token whose `context.positions` is 0.
    """


class FeedForward(Branch):
    """A layer that transforms each token by itself, such as the MLP."""


class RoutedFeedForward(FeedForward):
    """A feed-forward layer whose middle step has shapes that depend on the data, such as MoE.

    `route` and `combine` are compiled with the block, and `run_experts` runs between them.
    """

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.combine(self.run_experts(self.route(x, context), context))

    def route(self, x: Tensor, context: Context) -> Any:
        raise NotImplementedError

    def run_experts(self, routed: Any, context: Context) -> Any:
        raise NotImplementedError

    def combine(self, outputs: Any) -> Tensor:
        raise NotImplementedError
