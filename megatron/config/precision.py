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
    """`bfloat16` here makes the block mean bf16."""
    loss_scale: NonNegativeFloat = 0
    """A fixed loss scale, or 0 for one that adapts."""
    initial_scale_power: Annotated[int, Field(ge=0, le=100)] = 16
    """The adapting scale starts at 2 to this power."""
    loss_scale_window: PositiveInt = 1000
    """Steps without an overflow after which the scale doubles."""
    hysteresis: PositiveInt = 2
    """Overflows after which the scale starts to halve."""
    min_loss_scale: PositiveFloat = 1.0
    """The scale never halves to less than this."""


class Bf16Config(DeepSpeedBlock):
    enabled: bool = False
    """Compute in bf16."""


class DataTypes(DeepSpeedBlock):
    grad_accum_dtype: DTypeName | None = None
    """The dtype in which gradients are accumulated and all-reduced."""


class PrecisionConfig(Section):
    """Precision"""

    precision: DTypeName | Literal["fp8"] | None = None
    """The dtype of the computation. Master weights and optimizer state are always fp32."""
    te_fp8_mha: bool = False
    """Train the blocks' linear layers in FP8. `precision: fp8` is this with bf16 for the rest."""
    fp16: Fp16Config = Fp16Config()
    """Another way to choose fp16, and its loss scaling."""
    bf16: Bf16Config = Bf16Config()
    """Another way to choose bf16."""
    xla_autocast: bool = False
    """On XLA in bf16, keep the weights and the residual stream in fp32, and cast for matmuls."""
    allow_tf32: bool = False
    """On CUDA, round the inputs of fp32 matmuls to 10 bits, for the tensor cores."""
    data_types: DataTypes = DataTypes()
    """The dtype of accumulated gradients: fp32 by default."""
    communication_data_type: DTypeName | None = None
    """The dtype in which gradients are sent. Below ZeRO 2, `grad_accum_dtype` must match it."""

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
