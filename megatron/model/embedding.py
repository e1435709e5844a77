"""The first layer: token ids to the residual stream."""

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron.config import ModelConfig
from megatron.model.context import Context, Layer
from megatron.model.dropout import dropout
from megatron.model.positions import angle_tables
from megatron.mpu import Axis, ParamSpec, ShardedModule, TensorParallel, VocabParallelEmbedding

_SINUSOID_BASE = 10000.0


class LearnedPositions(ShardedModule):
    """The table of `pos_emb: learned`."""

    weight: Tensor

    def __init__(self, config: ModelConfig, parallel: TensorParallel) -> None:
        super().__init__()
        self.offset = config.opt_pos_emb_offset
        shape = (config.max_position_embeddings + self.offset, config.hidden_size)
        spec = ParamSpec.replicated(
            shape, "input", parallel.axis, parallel.sequence, role="position"
        )
        self.declare("weight", spec)

    def forward(self, positions: Tensor) -> Tensor:
        return F.embedding(positions + self.offset, self.weight)


class Embedding(Layer):
    """Word embeddings, any absolute position embeddings, and dropout."""

    def __init__(
        self, config: ModelConfig, vocab_size: int, parallel: TensorParallel, stages: Axis
    ) -> None:
        super().__init__()
        self.config = config
        self.parallel = parallel
        self.dropout = dropout
        self.word_embeddings = VocabParallelEmbedding(
            vocab_size, config.hidden_size, parallel, stages
        )
        if config.pos_emb == "learned":
            self.position_embeddings = LearnedPositions(config, parallel)

    def forward(self, tokens: Tensor, context: Context) -> Tensor:
        config = self.config
        x = self.word_embeddings(tokens.flatten())
        if config.pos_emb in ("learned", "sinusoidal"):
            positions = self.parallel.own_tokens(context.positions.expand_as(tokens).flatten())
            x = x + self._position_vectors(positions).to(x.dtype)
        if context.dropout_keys is None:
            return x
        return self.dropout(x, context.dropout_keys[:, -1], 0, config.hidden_dropout)

    def _position_vectors(self, positions: Tensor) -> Tensor:
        config = self.config
        if config.pos_emb == "learned":
            return self.position_embeddings(positions)
        length, width = config.max_position_embeddings, config.hidden_size
        cos, sin = angle_tables(length, width, _SINUSOID_BASE, None, positions.device)
        return torch.cat([sin[positions], cos[positions]], dim=-1)
