"""Settings of low-rank adaptation, and the matrices that it can adapt."""

from typing import Annotated, Any

from pydantic import Field, PositiveFloat, model_validator

from megatron.config.model import ModelConfig
from megatron.config.section import Section, require

MAX_RANK = 4096


def block_targets(model: ModelConfig, index: int) -> dict[str, tuple[str, range]]:
    """The adapters that a block can have: by name, a linear layer's path in it and its rows."""
    block = model.block_spec(index)
    return {
        name: (f"{path}.{layer}", rows)
        for path, branch in (("attention", block.mixer), ("mlp", block.feed_forward))
        if branch in block.branches
        for name, (layer, rows) in branch.lora_targets(model).items()
    }


def _all_targets(model: ModelConfig) -> list[str]:
    names = (name for index in range(model.num_layers) for name in block_targets(model, index))
    return list(dict.fromkeys(names))


class LoraConfig(Section):
    """LoRA"""

    lora_rank: Annotated[int, Field(ge=0, le=MAX_RANK)] = 0
    """Freeze the model and train adapters of this rank. With 0, every weight is trained."""
    lora_alpha: PositiveFloat | None = None
    """An adapter's output is scaled by `lora_alpha / lora_rank`. By default that ratio is 1."""
    lora_targets: Annotated[list[str], Field(min_length=1)] | None = None
    """The matrices that get adapters, by `peft`'s names; by default all. With a gated MLP they are
    `q_proj`, `k_proj`, `v_proj`, `o_proj`, `up_proj`, `gate_proj` and `down_proj`. Otherwise they
    are `query_key_value`, `dense`, `dense_h_to_4h` and `dense_4h_to_h`."""
    lora_train_embeddings: bool | None = None
    """Train the embedding and the output layer in full. By default only if tokens were added.
    Set it for tokens that the base model has but was never trained on."""

    @property
    def alpha(self) -> float:
        return self.lora_alpha or self.lora_rank

    @property
    def scale(self) -> float:
        return self.alpha / self.lora_rank

    def targets(self, model: ModelConfig) -> list[str]:
        known = _all_targets(model) if self.lora_rank else []
        return [name for name in known if name in (self.lora_targets or known)]

    def fingerprint(self, model: ModelConfig) -> dict[str, Any]:
        """The keys that define the adapters: equal for two configs that spell the same ones."""
        if not self.lora_rank:
            return {"lora_rank": 0}
        targets = self.targets(model)
        return {"lora_rank": self.lora_rank, "lora_alpha": self.alpha, "lora_targets": targets}

    def check_targets(self, model: ModelConfig) -> None:
        if not self.lora_rank:
            return
        known = _all_targets(model)
        require(known, "lora_rank is set, but none of this model's layers has lora_targets")
        for name in self.lora_targets or ():
            require(
                name in known,
                f"lora_targets has {name!r:.80}, and this model's choices are {', '.join(known)}",
            )

    @model_validator(mode="after")
    def _check(self) -> "LoraConfig":
        require(
            "lora_rank" in self.model_fields_set or not self.model_fields_set,
            "lora_alpha, lora_targets and lora_train_embeddings need lora_rank",
        )
        return self
