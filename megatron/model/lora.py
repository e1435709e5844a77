"""LoRA: a frozen model, with adapters on its blocks' matrices. See docs/reference/lora.md."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from megatron.config import LoraConfig, ModelConfig
from megatron.config.lora import block_targets
from megatron.errors import UserError
from megatron.model.head import EMBEDDING_NAME
from megatron.model.mtp import MTP_PREFIX
from megatron.model.transformer import Transformer
from megatron.mpu import declared_parameters
from megatron.mpu.layers import Adapter, Adapters, ParallelLinear

TASK_HEAD = "head.score.weight"
VOCABULARY_MATRICES = (EMBEDDING_NAME, "head.weight")
"""The parameters with a row for each token."""


class Site(NamedTuple):
    """The place of one adapter."""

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
    """Where the model's adapters are."""
    targets = lora.targets(model)
    for block in range(model.num_layers):
        for target, (layer, rows) in block_targets(model, block).items():
            if target in targets:
                yield Site(block, layer, target, rows)


def trained_in_full(lora: LoraConfig) -> set[str]:
    """The names of the unfrozen parameters that a `peft` adapter can hold."""
    return {TASK_HEAD, *(VOCABULARY_MATRICES if lora.lora_train_embeddings else ())}


def add_adapters(model: Transformer, lora: LoraConfig) -> None:
    """Freeze the pretrained weights, and give this rank's blocks their empty adapters."""
    if not lora.lora_rank:
        return
    trained = ("head", "embedding", "output") if lora.lora_train_embeddings else ("head",)
    for declared in declared_parameters(model):
        is_mtp = declared.name.startswith(MTP_PREFIX)  # may be new, and is in no adapter
        declared.tensor.requires_grad_(declared.spec.role in trained or is_mtp)
    blocks = {block.index: block for block in model.blocks}
    adapters: dict[ParallelLinear, dict[str, Adapter]] = defaultdict(dict)
    for site in sites(lora, model.config):
        if site.block in blocks:
            layer = dict(blocks[site.block].named_modules()).get(site.layer)
            if not isinstance(layer, ParallelLinear):
                raise UserError(
                    f"the LoRA target {site.target} is block{site.block}.{site.layer}, which is "
                    "not a ColumnParallelLinear or RowParallelLinear. Correct its lora_targets."
                )
            adapters[layer][site.target] = Adapter(
                layer.param_specs["weight"], site.rows, lora.lora_rank, layer.parallel.axis
            )
    for layer, own in adapters.items():
        layer.lora = Adapters(own, lora.scale)
