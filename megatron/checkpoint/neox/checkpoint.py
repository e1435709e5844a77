"""One step's folder of a GPT-NeoX run, behind the interface of our own checkpoints."""

import math
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megatron.checkpoint.base import Checkpoint, Progress
from megatron.checkpoint.compatibility import describe_differences
from megatron.checkpoint.neox.joining import JoinedTensors
from megatron.checkpoint.neox.metadata import (
    Metadata,
    Scheduler,
    counters,
    gradient_factor,
    loss_scale,
    model_file,
    stored_settings,
    stored_tokenizer,
)
from megatron.checkpoint.neox.optimizer import AdamState
from megatron.checkpoint.neox.optimizer_layouts import find_layout
from megatron.checkpoint.neox.pickles import Pickles
from megatron.checkpoint.neox.weights import (
    FIRST_BLOCK,
    RPE_TABLE,
    SPARSE_LAYOUT,
    StoredName,
    Weights,
)
from megatron.config import Config, ModelConfig, Settings, TrainingConfig, build_section
from megatron.config.model.attention_types import SparsityConfig
from megatron.config.optim import OptimConfig
from megatron.errors import UserError
from megatron.model import parameter_shapes
from megatron.model.mixers.attention.sparse_layout import Flags, SparsePattern
from megatron.optim import LossScaleState

_SIZE_KEYS = ("num_layers", "hidden_size", "num_attention_heads")
_WITH_RANDOM_BLOCKS = ("bigbird", "sparse_variable")


class NeoxCheckpoint(Checkpoint):
    """A GPT-NeoX step. Only `progress` and `tensors_with_optimizer` read the optimizer's state."""

    # GPT-NeoX offers it as a choice of kernel, so its users switch it on one set of weights.
    free_keys = ("bias_gelu_fusion",)

    def __init__(self, folder: Path) -> None:
        self.location = str(folder)
        self._pickles = Pickles(folder)
        if "zero_pp_rank_0_mp_rank_00_model_states.pt" in self._pickles.names:
            raise UserError(
                f"{folder} was written under ZeRO 3, which cannot be imported. Gather its weights "
                "with DeepSpeed's zero_to_fp32.py, as docs/reference/gpt-neox.md shows."
            )
        self._metadata = self._pickles[model_file(0)].parsed(Metadata)
        self._weights = Weights(self._pickles, self._metadata)
        self.vocab_size = self._weights.vocab_size
        values = stored_settings(folder)
        if not self._is_described_by(values):
            values = {k: v for k, v in values.items() if k not in ModelConfig.model_fields}
        self.settings = values
        self.tokenizer = stored_tokenizer(values)

    def inherited(self, model: ModelConfig) -> dict[str, Any]:
        self._check_sizes(model)
        weights = self._weights
        _check_gated_width(JoinedTensors(weights, model).shapes, model, self.location)
        keys: dict[str, Any] = {}
        if any(name.ours.endswith("norm.bias") for name in weights.shapes):
            keys["use_bias_in_norms"] = True  # GPT-NeoX never reads this key
        has_qk_layernorm = model.use_qk_layernorm and model.norm_kind.endswith("layernorm")
        if has_qk_layernorm and weights.tensor_size > 1:
            keys["qk_layernorm_groups"] = weights.tensor_size
        if sparsity := _stored_sparsity(weights, model):
            keys["sparsity_config"] = sparsity.pattern()
        return keys

    def tensors(self, model: ModelConfig) -> JoinedTensors:
        self._check_sizes(model)
        self._weights.check_files(model)
        _check_copies_agree(self._weights)
        return JoinedTensors(self._weights, model)

    def tensors_with_optimizer(self, model: ModelConfig) -> JoinedTensors:
        sources = self.tensors(model).sources
        try:
            adam, _ = self._optimizer
            if adam is None:
                raise UserError("it holds weights only.")
            adam.check_covers(chain.from_iterable(sources.values()))
        except UserError as error:
            raise UserError(
                f"cannot resume the optimizer of {self.location}: {error} To go on without its "
                "state, set no_load_optim: true or finetune: true."
            ) from None
        return JoinedTensors(self._weights, model, adam)

    @cached_property
    def progress(self) -> Progress | None:  # type: ignore[override]
        metadata, file = self._metadata, self._pickles[model_file(0)]
        if not metadata.batch_size or "lr_scheduler" not in file:
            return None  # a converter wrote it, or nothing was trained yet
        scheduler = file["lr_scheduler"].parsed(Scheduler)
        # An unusable state counts as there, so that a run that needs it is told what is wrong.
        steps, scale = max(scheduler.num_iters, 1), None
        with suppress(UserError):
            adam, scale = self._optimizer
            steps = adam.steps if adam else 0
        training = build_section(TrainingConfig, Settings(self.settings))
        length = training.seq_length or metadata.args.max_position_embeddings
        return Progress(
            counters=counters(metadata, scheduler.num_iters, training, length),
            batch_size=metadata.batch_size,
            schedule=scheduler.schedule,
            optimizer=self._state_kind,
            optimizer_steps=steps,
            loss_scale=scale,
        )

    @cached_property
    def _optimizer(self) -> tuple[AdamState | None, LossScaleState | None]:
        layout = find_layout(self._pickles, self._weights)
        if layout is None:
            return None, None
        if self._state_kind != "adamw" or self._optimizer_name == "adam8bit":
            raise UserError(
                f"it holds the state of {self._optimizer_name}, and only Adam's can be imported."
            )
        factor = gradient_factor(self._metadata, self._weights.is_pipeline)
        return AdamState(layout, self._weights, factor), loss_scale(layout.wrappers[0])

    @property
    def _optimizer_name(self) -> str:
        if self.settings.get("use_bnb_optimizer"):
            return "adam8bit"
        block = self._metadata.ds_config.optimizer or self.settings.get("optimizer") or {}
        return str(block.get("type") or "adam").lower()

    @property
    def _state_kind(self) -> str:
        with suppress(ValueError):
            return OptimConfig.model_validate({"optimizer": self._optimizer_name}).state_kind
        return self._optimizer_name

    def _check_sizes(self, model: ModelConfig) -> None:
        wanted = {key: getattr(model, key) for key in _SIZE_KEYS}
        stored = self._metadata.args.model_dump(exclude_none=True)
        if contradictions := describe_differences(wanted, stored):
            raise UserError(
                f"the config describes another model than {self.location} holds: "
                f"{'; '.join(contradictions)}. Correct the config, or use another load folder."
            )

    def _is_described_by(self, values: dict[str, Any]) -> bool:
        """Whether the stored keys fit the weights. A script or an old release may have differed."""
        keys = {key: value for key, value in values.items() if key in ModelConfig.model_fields}
        try:
            config = Config.from_values(keys | {"seq_length": values.get("seq_length")})
            config = config.updated(**self.inherited(config.model))
        except UserError:
            return False
        return self.tensors(config.model).shapes == parameter_shapes(config, self.vocab_size)


def _check_gated_width(shapes: dict[str, tuple[int, ...]], model: ModelConfig, where: str) -> None:
    first, second = (shapes.get(f"block0.mlp.linear{number}.weight") for number in (1, 2))
    if not (model.gated and first and second and first[0] == 2 * second[-1]):
        return
    if (width := second[-1]) != model.ffn_width:
        other = f", or intermediate_size: {3 * width}" * (width % model.mlp_multiple_of == 0)
        raise UserError(
            f"the gated MLPs in {where} are {width} wide, but the config makes them "
            f"{model.ffn_width} wide (a gated intermediate_size is three times the width). "
            f"Write mlp_width: {width}{other}."
        )


def _check_copies_agree(weights: Weights) -> None:
    """Refuse the two parameters that GPT-NeoX lets drift apart between ranks, if they have."""
    tables = [name for name in weights.shapes if name.name == RPE_TABLE]
    pairs = [((name, 0), (tables[0], 0), "pipeline stages") for name in tables]
    for name, shape in weights.shapes.items():
        if ".qk_layernorm." in name.ours and shape == (1,):
            pairs += [((name, r), (name, 0), "tensor ranks") for r in range(weights.tensor_size)]
    for copy, original, holders in pairs:
        if not torch.equal(weights.whole(*copy), weights.whole(*original)):
            raise UserError(
                f"{copy[0].name} in {weights.entry(*copy).path} differs between GPT-NeoX's "
                f"{holders}, and deepy keeps one value of it. To import the model anyway, "
                "write the same value into each file."
            )


def _stored_sparsity(weights: Weights, model: ModelConfig) -> SparsityConfig | None:
    """The config with the random blocks that GPT-NeoX drew. None where it drew none."""
    config = model.sparsity_config
    layouts = {
        layer: layout
        for layer, kind in enumerate(model.attention_types)
        if kind != "global" and (layout := _stored_layout(weights, model, layer)) is not None
    }
    random_blocks = [
        _pattern(model, config, layer, layouts[layer]).random_blocks_in(layouts[layer])
        if layer in layouts and kind in _WITH_RANDOM_BLOCKS
        else []
        for layer, kind in enumerate(model.attention_types)
    ]
    if any(random_blocks):
        config = config.model_copy(update={"random_blocks": random_blocks})
    for layer, layout in layouts.items():
        if (_pattern(model, config, layer, layout).layout() != np.tril(layout)).any():
            raise UserError(
                f"{weights.entry(_layout_name(layer), 0).path} holds another sparse pattern for "
                f"layer {layer} than attention_config and sparsity_config give. Restore them."
            )
    return config if any(random_blocks) else None


def _layout_name(layer: int) -> StoredName:
    return StoredName(FIRST_BLOCK + layer, SPARSE_LAYOUT)


def _stored_layout(weights: Weights, model: ModelConfig, layer: int) -> Flags | None:
    name = _layout_name(layer)
    if name not in weights.names:
        return None
    shards = []
    blocks = math.prod(weights.entry(name, 0).shape[-1:])
    for rank in range(weights.tensor_size):
        shape = (model.num_attention_heads // weights.tensor_size, blocks, blocks)
        if weights.entry(name, rank).shape != shape:
            raise weights.entry(name, rank).error(f"does not have the shape {shape}")
        shards.append(weights.whole(name, rank).bool())
    return torch.cat(shards).numpy()


def _pattern(model: ModelConfig, config: SparsityConfig, layer: int, like: Flags) -> SparsePattern:
    length = like.shape[-1] * config.block
    kind, heads = model.attention_types[layer], range(model.num_attention_heads)
    return SparsePattern(kind, config, length, length, seed=0, layer=layer, heads=heads)
