"""The base class of blocks, and the transformer block."""

import copy
from typing import Any

from torch import Tensor

from megatron.config.model import BlockSpec
from megatron.errors import UserError
from megatron.model.branch import (
    Branch,
    FeedForward,
    LayerArgs,
    Mixer,
    RoutedFeedForward,
    Wrapper,
)
from megatron.model.context import Context, Layer
from megatron.model.dropout import dropout
from megatron.model.norms import Norm


class Block(Layer):
    """A mixer and a feed-forward layer, joined by the residual stream.

    A subclass builds its norms, `self.attention = spec.mixer.build(args)` and `self.mlp =
    spec.feed_forward.build(args)`, and defines `before_mlp`. It may leave out either branch. A
    block is the unit of compilation, activation checkpointing, ZeRO 3 and pipeline partitioning.
    """

    def __init__(self, args: LayerArgs) -> None:
        super().__init__()
        self.index = args.index
        self.parallel = args.parallel
        self.hidden_dropout = args.config.hidden_dropout
        self.residual_scale = args.config.residual_scale
        self.attention: Any = None
        self.mlp: Any = None

    def before_mlp(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """Call `self.attention(..., context)`. Return the residual stream and the MLP's input."""
        raise NotImplementedError

    def after_mlp(self, x: Tensor, output: Tensor, context: Context) -> Tensor:
        """Add the MLP's `output` to the residual stream `x`."""
        return x + self.dropout(output, context, 1)

    def dropout(self, output: Tensor, context: Context, branch: int) -> Tensor:
        """The output of the mixer (`branch` 0) or the MLP (1), as it joins the residual stream.

        This applies `hidden_dropout`, and the residual multiplier.
        """
        return self._scaled(dropout(output, context.dropout_keys, branch, self.hidden_dropout))

    def _scaled(self, output: Tensor) -> Tensor:
        return output if self.residual_scale == 1 else output * self.residual_scale

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """Prepare both branches eagerly, then run the compiled parts, which equal blocks share."""
        if (keys := context.dropout_keys) is not None:
            context = copy.copy(context)
            context.dropout_keys = keys[:, self.index]
        mixer, mlp = self.attention, self.mlp
        mixer_context = context if mixer is None else mixer.own_context(context)
        mlp_context = context if mlp is None else mlp.own_context(context)
        if not isinstance(mlp, RoutedFeedForward):
            return self.compute(x, mixer_context, mlp_context)
        x, routed = self.before_experts(x, mixer_context, mlp_context)
        return self.after_experts(x, mlp.run_experts(routed, mlp_context), mlp_context)

    def compute(self, x: Tensor, mixer_context: Context, mlp_context: Context) -> Tensor:
        x, mlp_input = self.before_mlp(x, mixer_context)
        if self.mlp is None:
            return x
        return self.after_mlp(x, self.mlp(mlp_input, mlp_context), mlp_context)

    def before_experts(
        self, x: Tensor, mixer_context: Context, mlp_context: Context
    ) -> tuple[Tensor, Any]:
        x, mlp_input = self.before_mlp(x, mixer_context)
        return x, self.mlp.route(mlp_input, mlp_context)

    def after_experts(self, x: Tensor, outputs: Any, context: Context) -> Tensor:
        return self.after_mlp(x, self.mlp.combine(outputs), context)

    def wrap_parts(self, wrap: Wrapper) -> None:
        """Wrap each method that can be one compiled graph."""
        for branch in (self.attention, self.mlp):
            if branch is not None:
                branch.wrap_parts(wrap)
        for name in ("compute", "before_experts", "after_experts"):
            setattr(self, name, wrap(getattr(self, name)))


class TransformerBlock(Block):
    """One or two branches, with norms where the spec has them.

    Under `gpt_j_residual` both branches read the block's input.
    """

    def __init__(self, spec: BlockSpec, args: LayerArgs) -> None:
        super().__init__(args)
        config = args.config
        has_mixer, has_mlp = spec.mixer in spec.branches, spec.feed_forward in spec.branches

        def norm(is_wanted: bool) -> Any:
            return Norm(config, config.hidden_size, args.parallel.axis) if is_wanted else None

        self.parallel_residual = config.gpt_j_residual and has_mixer and has_mlp
        shares_norm = self.parallel_residual and config.gpt_j_tied
        self.input_layernorm = norm(has_mixer and spec.norms_inputs)
        self.attention = spec.mixer.build(args) if has_mixer else None
        self.attention_output_norm = norm(has_mixer and spec.norms_outputs)
        self.post_attention_layernorm = norm(has_mlp and spec.norms_inputs and not shares_norm)
        self.mlp = spec.feed_forward.build(args) if has_mlp else None
        self.mlp_output_norm = norm(has_mlp and spec.norms_outputs)
        # One all-reduce for both branches skips these methods, so none may be overridden.
        self.shares_all_reduce = (
            self.parallel_residual
            and not spec.norms_outputs
            and type(self) is TransformerBlock
            and type(self.attention).forward is type(self.mlp).forward is Branch.forward
        )

    def before_mlp(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        if self.attention is None:
            return x, _normed(self.post_attention_layernorm, x)
        normed = _normed(self.input_layernorm, x)
        output = _normed(self.attention_output_norm, self.attention(normed, context))
        output = self.dropout(output, context, 0)
        if self.parallel_residual:
            return x + output, self._mlp_input(x, normed)
        if self.post_attention_layernorm is None:
            x = x + output
            return x, x
        return self.post_attention_layernorm.of_sum(x, output)

    def after_mlp(self, x: Tensor, output: Tensor, context: Context) -> Tensor:
        return super().after_mlp(x, _normed(self.mlp_output_norm, output), context)

    def compute(self, x: Tensor, mixer_context: Context, mlp_context: Context) -> Tensor:
        # One rank that decodes has no all-reduce to save, and its matmuls can add the biases.
        decodes_alone = mixer_context.continues and self.parallel.axis.size == 1
        if not self.shares_all_reduce or mixer_context.dropout_keys is not None or decodes_alone:
            return super().compute(x, mixer_context, mlp_context)
        normed = _normed(self.input_layernorm, x)
        first, second = self.attention.output_layer, self.mlp.output_layer
        partial = first.matmul(self.attention.features(normed, mixer_context))
        features = self.mlp.features(self._mlp_input(x, normed), mlp_context)
        both = second.reduced_matmul(features, partial)
        # Added first, the biases share one gradient. Two equal ones break Inductor's bf16 C++.
        biases = [bias for bias in (first.bias, second.bias) if bias is not None]
        return x + self._scaled(both + sum(biases))

    def _mlp_input(self, x: Tensor, normed: Tensor) -> Tensor:
        return normed if self.post_attention_layernorm is None else self.post_attention_layernorm(x)


def _normed(norm: Norm | None, x: Tensor) -> Tensor:
    return x if norm is None else norm(x)


def build_block(spec: BlockSpec, args: LayerArgs) -> Block:
    """Build a block, and refuse a plugin's module that has the wrong class or computes nothing."""
    block = spec.build(args)
    for part, module, base, methods in (
        (spec, block, Block, ("before_mlp", "compute")),
        (spec.mixer, getattr(block, "attention", None), Mixer, ("forward", "features")),
        (spec.feed_forward, getattr(block, "mlp", None), FeedForward, ("forward", "features")),
    ):
        is_complete = isinstance(module, base) and any(
            getattr(type(module), name) is not getattr(base, name) for name in methods
        )
        if part in (spec, *spec.branches) and not is_complete:
            raise UserError(
                f"the {part.kind} {part.type} of block {args.index} built {type(module).__name__}. "
                f"Build a subclass of megatron.model.{base.__name__} that defines {methods[0]}."
            )
    return block
