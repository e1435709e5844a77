"""A transformer block."""

from collections.abc import Callable

from torch import Tensor

from megatron.config import ModelConfig
from megatron.model.context import Context, Layer
from megatron.model.dropout import dropout
from megatron.model.ffn.mlp import Mlp
from megatron.model.ffn.moe import MoE, Permutation, Routed
from megatron.model.mixers.attention.layer import Attention
from megatron.model.norms import Norm
from megatron.mpu import Mesh, TensorParallel


class Block(Layer):
    def __init__(
        self,
        config: ModelConfig,
        index: int,
        seed: int,
        parallel: TensorParallel,
        mesh: Mesh,
        seq_length: int | None = None,
    ) -> None:
        super().__init__()
        self.index = index
        self.parallel = parallel
        self.parallel_residual = config.gpt_j_residual
        self.hidden_dropout = config.hidden_dropout
        shares_norm = config.gpt_j_residual and config.gpt_j_tied
        self.input_layernorm = Norm(config, config.hidden_size, parallel.axis)
        self.attention = Attention(config, index, seed, parallel, mesh, seq_length)
        self.post_attention_layernorm = (
            None if shares_norm else Norm(config, config.hidden_size, parallel.axis)
        )
        self.mlp: Mlp | MoE = (
            MoE(config, parallel, mesh) if config.has_experts(index) else Mlp(config, parallel)
        )

    def wrap_parts(self, wrap: Callable[[Callable], Callable]) -> None:
        """Wrap each method that can be one graph. Experts run between two such parts."""
        if isinstance(self.mlp, MoE):
            self.mlp.wrap_parts(wrap)
        for name in ("compute", "before_experts", "after_experts"):
            setattr(self, name, wrap(getattr(self, name)))

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """Does what differs from block to block, so that all share the compiled parts."""
        dropout_keys = None if context.dropout_keys is None else context.dropout_keys[:, self.index]
        context = self.attention.prepare(context)
        if not isinstance(self.mlp, MoE):
            return self.compute(x, context, dropout_keys)
        attended, routed = self.before_experts(
            x, context, dropout_keys, self.mlp.jitter_keys(dropout_keys)
        )
        outputs = self.mlp.run_experts(routed, context)
        return self.after_experts(attended, outputs, routed.placement, dropout_keys)

    def compute(self, x: Tensor, context: Context, dropout_keys: Tensor | None) -> Tensor:
        if self.parallel_residual and dropout_keys is None:
            return x + self._both_branches_in_one_sum(x, context)
        attended, mlp_input = self._attend(x, context, dropout_keys)
        return attended + dropout(self.mlp(mlp_input), dropout_keys, 1, self.hidden_dropout)

    def before_experts(
        self, x: Tensor, context: Context, dropout_keys: Tensor | None, jitter_keys: Tensor | None
    ) -> tuple[Tensor, Routed]:
        assert isinstance(self.mlp, MoE)
        attended, mlp_input = self._attend(x, context, dropout_keys)
        return attended, self.mlp.route(mlp_input, context, jitter_keys)

    def after_experts(
        self, attended: Tensor, outputs: Tensor, placement: Permutation, dropout_keys: Tensor | None
    ) -> Tensor:
        assert isinstance(self.mlp, MoE)
        branch = self.mlp.combine(outputs, placement)
        return attended + dropout(branch, dropout_keys, 1, self.hidden_dropout)

    def _attend(
        self, x: Tensor, context: Context, dropout_keys: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """The residual stream with attention added, and the MLP's input."""
        normed = self.input_layernorm(x)
        branch = dropout(self.attention(normed, context), dropout_keys, 0, self.hidden_dropout)
        if self.parallel_residual or self.post_attention_layernorm is None:
            return x + branch, self._mlp_input(x, normed)
        return self.post_attention_layernorm.of_sum(x, branch)

    def _mlp_input(self, x: Tensor, normed: Tensor) -> Tensor:
        return normed if self.post_attention_layernorm is None else self.post_attention_layernorm(x)

    def _both_branches_in_one_sum(self, x: Tensor, context: Context) -> Tensor:
        assert isinstance(self.mlp, Mlp)
        normed = self.input_layernorm(x)
        dense, linear2 = self.attention.dense, self.mlp.linear2
        attention = dense.matmul(self.attention.features(normed, context))
        both = linear2.reduced_matmul(self.mlp.features(self._mlp_input(x, normed)), attention)
        # Added first, the biases share one gradient. Two equal ones break Inductor's bf16 C++.
        biases = [bias for bias in (dense.bias, linear2.bias) if bias is not None]
        return both + sum(biases)
