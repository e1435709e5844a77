"""Settings of the dtypes."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from megatron.config.section import DeepSpeedBlock, Section, require

DType = Literal["fp32", "bf16", "fp16"]
DTypeName = Literal["fp32", "float32", "bf16", "bfloat16", "fp16", "float16"]


def short_name(name: str) -> DType:
    return "bf16" if name.startswith("b") else "fp16" if name.endswith("16") else "fp32"


class Fp16Config(DeepSpeedBlock):
    enabled: bool = False
    """Compute in fp16, with loss scaling."""
    type: DTypeName = "fp16"
    """`bfloat16` makes this block select bf16 instead of fp16."""
    loss_scale: NonNegativeFloat = 0
    """A fixed loss scale, or 0 for dynamic loss scaling."""
    initial_scale_power: Annotated[int, Field(ge=0, le=100)] = 16
    """The dynamic loss scale starts at 2 to this power."""
    loss_scale_window: PositiveInt = 1000
    """The dynamic loss scale doubles after this many steps without an overflow."""
    hysteresis: PositiveInt = 2
    """The dynamic loss scale starts to halve after this many overflows."""
    min_loss_scale: PositiveFloat = 1.0
    """Lower bound on the dynamic loss scale."""


class Bf16Config(DeepSpeedBlock):
    enabled: bool = False
    """Compute in bf16."""


class DataTypes(DeepSpeedBlock):
    grad_accum_dtype: DTypeName | None = None
    """The dtype in which gradients are accumulated and all-reduced. By default fp32."""


class PrecisionConfig(Section):
    """Precision"""

    precision: DTypeName | Literal["fp8"] | None = None
    """The compute dtype, by default fp32. Master weights and optimizer state are always fp32. `fp8`
    runs the blocks' linear layers in FP8 and the rest in bf16; on a GPU it needs Ada, Hopper or
    later."""
    te_fp8_mha: bool = False
    """GPT-NeoX's key for running the blocks' linear layers in FP8. The rest runs in the dtype that
    `precision` names."""
    fp16: Fp16Config = Fp16Config()
    """DeepSpeed's block for selecting fp16 and configuring loss scaling."""
    bf16: Bf16Config = Bf16Config()
    """DeepSpeed's block for selecting bf16."""
    xla_autocast: bool = False
    """On XLA with `precision: bf16`, keep the weights and the residual stream in fp32, and run only
    the matmuls in bf16."""
    allow_tf32: bool = False
    """On CUDA, let fp32 matmuls use the tensor cores, which round their inputs to TF32."""
    data_types: DataTypes = DataTypes()
    """DeepSpeed's block for the dtype of gradients."""
    communication_data_type: DTypeName | None = None
    """The dtype in which ranks send gradients. At ZeRO stages 0 and 1, a 16-bit dtype takes effect
    only if `data_types.grad_accum_dtype` names the same one."""

    @property
    def _choices(self) -> dict[str, DType]:
        named = {
            "precision": "bf16" if self.precision == "fp8" else self.precision,
            "fp16.enabled": self.fp16.enabled and self.fp16.type,
            "bf16.enabled": self.bf16.enabled and "bf16",
        }
        return {key: short_name(name) for key, name in named.items() if name}

    @property
    def compute(self) -> DType:
        return next(iter(self._choices.values()), "fp32")

    @property
    def fp8(self) -> bool:
        return self.precision == "fp8" or self.te_fp8_mha

    def gradients(self, zero_stage: int) -> DType:
        """The gradients' dtype. Below ZeRO 2 they are accumulated and sent in the same one."""
        accumulation, sent = self.data_types.grad_accum_dtype, self.communication_data_type
        if zero_stage >= 2:
            return short_name(sent or accumulation or "fp32")
        accumulated = short_name(accumulation or "fp32")
        return accumulated if short_name(sent or accumulated) == accumulated else "fp32"

    @model_validator(mode="after")
    def _check(self) -> "PrecisionConfig":
        require(
            len(set(self._choices.values())) < 2,
            ", but ".join(f"{key} asks for {name}" for key, name in self._choices.items()),
        )
        require(
            self.gradients(zero_stage=2) != "fp16" or self.compute == "fp16",
            "fp16 gradients (data_types, communication_data_type) underflow without the loss "
            "scaling of precision: fp16",
        )
        return self
