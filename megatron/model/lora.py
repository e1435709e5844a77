"""LoRA: a frozen model, with adapters on its blocks' matrices. See docs/lora.md."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch

from megatron.config import Config, LoraConfig, ModelConfig
from megatron.model.head import EMBEDDING_NAME
from megatron.model.transformer import Transformer
from megatron.mpu import Mesh, declared_parameters
from megatron.mpu.adapters import Adapter, Adapters
from megatron.mpu.layers import ParallelLinear

TASK_HEAD = "head.score.weight"
VOCABULARY_MATRICES = (EMBEDDING_NAME, "head.weight")
"""The parameters with a row for each token."""


class Site(NamedTuple):
    """Where one adapter is."""

    block: int
    layer: str
    target: str
    rows: range

    @property
    def weight(self) -> str:
        """The global name of the matrix."""
        return f"block{self.block}.{self.layer}.weight"

    @property
    def factors(self) -> tuple[str, str]:
        """The global names of `a` and `b`."""
        adapter = f"block{self.block}.{self.layer}.lora.{self.target}"
        return f"{adapter}.a", f"{adapter}.b"


def sites(lora: LoraConfig, model: ModelConfig) -> Iterator[Site]:
    """Experts and their routers get none."""
    targets = lora.targets(model)
    for block in range(model.num_layers):
        for target, (layer, rows) in targets.items():
            if not (layer.startswith("mlp.") and model.has_experts(block)):
                yield Site(block, layer, target, rows)


def trained_in_full(lora: LoraConfig) -> set[str]:
    """The names of the parameters that are not frozen, where the model has them."""
    return {TASK_HEAD, *(VOCABULARY_MATRICES if lora.lora_train_embeddings else ())}


def add_adapters(model: Transformer, lora: LoraConfig) -> None:
    """Freeze all but `trained_in_full`, and give this rank's blocks their empty adapters."""
    if not lora.lora_rank:
        return
    for name, owner, attribute, _ in declared_parameters(model):
        getattr(owner, attribute).requires_grad_(name in trained_in_full(lora))
    blocks = {block.index: block for block in model.blocks}
    adapters: dict[ParallelLinear, dict[str, Adapter]] = defaultdict(dict)
    for site in sites(lora, model.config):
        if site.block in blocks:
            layer = blocks[site.block].get_submodule(site.layer)
            assert isinstance(layer, ParallelLinear)
            adapters[layer][site.target] = Adapter(
                layer.param_specs["weight"], site.rows, lora.lora_rank, layer.parallel.axis
            )
    for layer, own in adapters.items():
        layer.lora = Adapters(own, lora.scale)


def count_trained_parameters(config: Config, vocab_size: int) -> int:
    with torch.device("meta"):
        model = Transformer(config, vocab_size, Mesh())
        add_adapters(model, config.lora)
    return sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
