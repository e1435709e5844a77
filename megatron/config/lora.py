"""Settings of low-rank adaptation, and the matrices that it can adapt."""

from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

from pydantic import Field, PositiveFloat, model_validator

from megatron.config.model import ModelConfig
from megatron.config.section import Section, require

if TYPE_CHECKING:
    from megatron.config.root import Config

MAX_RANK = 4096


class Projection(NamedTuple):
    """Rows of one of a block's matrices."""

    layer: str
    rows: range


def projections(model: ModelConfig) -> dict[str, Projection]:
    """As `peft` sees a Llama if the MLP is gated, else a GPT-NeoX: adapters map one to one."""
    queries = model.num_attention_heads * model.head_width
    keys, width = model.kv_heads * model.head_width, model.ffn_width
    fused, hidden = "attention.query_key_value", range(model.hidden_size)
    if model.gated:
        attention = {
            "q_proj": Projection(fused, range(queries)),
            "k_proj": Projection(fused, range(queries, queries + keys)),
            "v_proj": Projection(fused, range(queries + keys, queries + 2 * keys)),
            "o_proj": Projection("attention.dense", hidden),
        }
        mlp = {
            "up_proj": Projection("mlp.linear1", range(width)),
            "gate_proj": Projection("mlp.linear1", range(width, 2 * width)),
            "down_proj": Projection("mlp.linear2", hidden),
        }
    else:
        attention = {
            "query_key_value": Projection(fused, range(queries + 2 * keys)),
            "dense": Projection("attention.dense", hidden),
        }
        mlp = {
            "dense_h_to_4h": Projection("mlp.linear1", range(width)),
            "dense_4h_to_h": Projection("mlp.linear2", hidden),
        }
    return attention | mlp if model.dense_layers else attention


class LoraConfig(Section):
    """LoRA"""

    lora_rank: Annotated[int, Field(ge=0, le=MAX_RANK)] = 0
    """Freeze the model and train adapters of this rank. With 0, every weight is trained."""
    lora_alpha: PositiveFloat | None = None
    """An adapter's output is multiplied by this over `lora_rank`. By default `lora_rank`."""
    lora_targets: Annotated[list[str], Field(min_length=1)] | None = None
    """The matrices that get adapters, by `peft`'s names. By default all in attention and MLPs."""
    lora_train_embeddings: bool | None = None
    """Train the embedding and the output layer in full. By default only if tokens were added."""

    @property
    def alpha(self) -> float:
        return self.lora_alpha or self.lora_rank

    @property
    def scale(self) -> float:
        return self.alpha / self.lora_rank

    def targets(self, model: ModelConfig) -> dict[str, Projection]:
        known = projections(model) if self.lora_rank else {}
        return {name: known[name] for name in known if name in (self.lora_targets or known)}

    def function(self, model: ModelConfig) -> dict[str, Any]:
        """What adapters are tied to, by key: equal for two configs that spell the same ones."""
        if not self.lora_rank:
            return {"lora_rank": 0}
        targets = list(self.targets(model))
        return {"lora_rank": self.lora_rank, "lora_alpha": self.alpha, "lora_targets": targets}

    @model_validator(mode="after")
    def _check(self) -> "LoraConfig":
        require(
            "lora_rank" in self.model_fields_set or not self.model_fields_set,
            "lora_alpha, lora_targets and lora_train_embeddings need lora_rank",
        )
        return self


def check_lora(config: "Config") -> None:
    if not config.lora.lora_rank:
        return
    known = projections(config.model)
    for name in config.lora.lora_targets or ():
        require(
            name in known,
            f"lora_targets has {name!r:.80}, and this model's choices are {', '.join(known)}",
        )
    require(
        config.optim.optimizer_name != "muon",
        "lora_rank does not work with optimizer.type Muon, which is made for whole matrices. "
        "Use Adam.",
    )
