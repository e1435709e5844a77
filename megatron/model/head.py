"""The last layer: the residual stream to a loss, or to logits."""

from dataclasses import replace

import torch.nn.functional as F
from torch import Tensor

from megatron.config import ModelConfig
from megatron.fused_kernels import linear_cross_entropy
from megatron.model.context import Context, Layer
from megatron.model.context_parallel.selection import gather_selected
from megatron.model.norms import Norm
from megatron.mpu import Axis, Sharding, TensorParallel, VocabParallelEmbedding
from megatron.mpu.layers import WeightedLayer

EMBEDDING_NAME = "embedding.word_embeddings.weight"


class LanguageModelHead(WeightedLayer, Layer):
    """Tied weights are `embedding`'s if it is on this stage, else a copy that `stages` share."""

    weight: Tensor | None

    def __init__(
        self,
        config: ModelConfig,
        vocab_size: int,
        parallel: TensorParallel,
        embedding: VocabParallelEmbedding | None,
        stages: Axis,
        z_loss: float,
    ) -> None:
        super().__init__()
        self.parallel = parallel
        self.vocab_size = vocab_size
        self.z_loss = z_loss
        self.norm = Norm(config, config.hidden_size, parallel.axis)
        sharding = Sharding.split((vocab_size, config.hidden_size), "input", parallel.axis)
        if not config.no_weight_tying:
            sharding = replace(sharding, stages=stages, tied_to=EMBEDDING_NAME)
        # In a list, so that the embedding is not registered twice.
        self._tied_here = [embedding] if embedding and not config.no_weight_tying else []
        self.declare("weight", None if self._tied_here else sharding)

    @property
    def output_layer(self) -> "VocabParallelEmbedding | LanguageModelHead":
        return self._tied_here[0] if self._tied_here else self

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """The summed loss where there are labels, else this tensor rank's share of the logits."""
        weight = self.output_layer.weight
        assert weight is not None
        x = self.parallel.enter(self.norm(x))
        if context.labels is None:
            if context.select is None:
                return F.linear(x.view(*context.tokens.shape, -1), weight)
            return F.linear(gather_selected(x, context, TensorParallel()), weight)
        objective, cross_entropy = linear_cross_entropy(
            x,
            weight,
            context.labels.flatten(),
            axis=self.parallel.axis,
            vocab_size=self.vocab_size,
            z_loss=self.z_loss,
            gradient_scale=context.gradient_scale,
            sink=self.output_layer.active_sink if context.gradient_scale is not None else None,
        )
        context.cross_entropies.append(cross_entropy)
        return objective
