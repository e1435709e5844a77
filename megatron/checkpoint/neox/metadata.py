"""What `mp_rank_00_model_states.pt` says about the run. Converters and old releases say less."""

from typing import Any

from pydantic import AliasChoices, BaseModel, Field, NonNegativeInt, PositiveInt

from megatron.checkpoint.compatibility import describe_differences
from megatron.config import ModelConfig

_SIZE_KEYS = ("num_layers", "hidden_size", "num_attention_heads")


def model_file(model_rank: int) -> str:
    """`model_rank` is stage x tensor size + tensor rank."""
    return f"mp_rank_{model_rank:02}_model_states.pt"


class Arguments(BaseModel):
    num_layers: PositiveInt | None = None
    hidden_size: PositiveInt | None = None
    num_attention_heads: PositiveInt | None = None
    max_position_embeddings: NonNegativeInt = 0
    model_parallel_size: PositiveInt | None = None

    def contradictions(self, model: ModelConfig) -> list[str]:
        wanted = {key: getattr(model, key) for key in _SIZE_KEYS}
        return describe_differences(wanted, self.model_dump(exclude_none=True))


class DeepSpeedConfig(BaseModel):
    train_batch_size: PositiveInt | None = None
    gradient_accumulation_steps: PositiveInt = 1
    gradient_clipping: float = 0
    optimizer: dict[str, Any] | None = None


class Metadata(BaseModel):
    iteration: NonNegativeInt = Field(0, validation_alias=AliasChoices("iteration", "total_iters"))
    global_steps: NonNegativeInt = 0
    global_samples: NonNegativeInt = 0
    mp_world_size: PositiveInt | None = None
    """Tensor ranks x pipeline stages."""
    args: Arguments = Arguments()
    ds_config: DeepSpeedConfig = DeepSpeedConfig()
    ds_version: str = ""

    @property
    def batch_size(self) -> int:
        """0 where the file does not tell."""
        return self.ds_config.train_batch_size or self.global_samples // max(self.global_steps, 1)
