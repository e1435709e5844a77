"""Settings that change how a run is laid out and executed, and never what it computes."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from megatron.config.model import ModelConfig
from megatron.config.section import Block, Section, require
from megatron.errors import UserError


@dataclass(frozen=True)
class Layout:
    """How many ranks lie along each axis."""

    data: int = 1
    tensor: int = 1
    pipe: int = 1

    @property
    def world_size(self) -> int:
        return self.data * self.tensor * self.pipe

    def __str__(self) -> str:
        return f"{self.data} data x {self.tensor} tensor x {self.pipe} pipeline"


class ZeroConfig(Block):
    stage: Annotated[int, Field(ge=0, le=3)] = 0
    """Split over the data ranks: 1 optimizer state, 2 gradients too, 3 weights too."""

    @model_validator(mode="after")
    def _refuse_offload(self) -> "ZeroConfig":
        extra: dict[str, Any] = self.model_extra or {}
        for key in ("cpu_offload", "cpu_offload_params", "offload_optimizer", "offload_param"):
            value = extra.get(key)
            enabled = (
                value.get("device") not in (None, "none") if isinstance(value, dict) else value
            )
            require(not enabled, f"{key} is not supported; raise the stage to save memory")
        return self


class ParallelConfig(Section):
    """Parallelism and memory"""

    model_parallel_size: NonNegativeInt = 1
    """Number of tensor-parallel ranks."""
    pipe_parallel_size: NonNegativeInt = 0
    """Number of pipeline stages. 0 and 1 mean the same."""
    pipeline_schedule: Literal["1f1b", "gpipe"] = "1f1b"
    """The order in which the stages work through the micro-batches."""
    sequence_parallel: bool = False
    """Split norms, dropout and residuals over the tensor ranks, by token."""
    fp32_allreduce: bool = False
    """Sum half-precision activations over the tensor ranks in fp32."""
    zero_optimization: ZeroConfig = ZeroConfig()
    """What the data-parallel ranks split among themselves."""
    checkpoint_activations: bool = False
    """Recompute each block's activations in the backward pass instead of keeping them."""
    checkpoint_num_layers: PositiveInt = 1
    """Blocks that are recomputed as one piece."""
    partition_activations: bool = False
    """Split the inputs that recomputation keeps over the tensor ranks."""
    checkpoint_in_cpu: bool = False
    """Hold the inputs that recomputation keeps in host memory."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to run. `auto` takes CUDA where there is a GPU."""
    engine: Literal["torch"] = "torch"
    """What runs the step."""
    compile: bool | None = None
    """Compile the blocks. By default on, where the device's compiler is installed."""
    deterministic: bool = False
    """Use only kernels that repeat bit for bit. CPU runs always do."""

    @property
    def tensor(self) -> int:
        return max(self.model_parallel_size, 1)

    @property
    def pipe(self) -> int:
        return max(self.pipe_parallel_size, 1)

    def layout(self, world_size: int) -> Layout:
        ranks_per_model = self.tensor * self.pipe
        if world_size < 1 or world_size % ranks_per_model:
            raise UserError(
                f"model_parallel_size ({self.tensor}) x pipe_parallel_size ({self.pipe}) needs "
                f"a multiple of {ranks_per_model} processes, but there are {world_size}. "
                "Change those keys, or num_gpus."
            )
        return Layout(world_size // ranks_per_model, self.tensor, self.pipe)

    def splits_weights(self, layout: Layout) -> bool:
        return layout.tensor > 1 or (layout.data > 1 and self.zero_optimization.stage > 0)

    def check_fits(self, model: ModelConfig) -> None:
        tensor = f"model_parallel_size ({self.tensor})"
        require(
            model.num_attention_heads % self.tensor == 0,
            f"{tensor} must divide num_attention_heads ({model.num_attention_heads})",
        )
        require(
            model.kv_heads % self.tensor == 0 or self.tensor % model.kv_heads == 0,
            f"{tensor} must divide num_kv_heads ({model.kv_heads}) or be a multiple of it",
        )
        require(self.tensor <= model.ffn_width, f"{tensor} exceeds mlp_width ({model.ffn_width})")
        require(
            self.pipe <= model.num_layers,
            f"pipe_parallel_size ({self.pipe}) exceeds num_layers ({model.num_layers})",
        )
