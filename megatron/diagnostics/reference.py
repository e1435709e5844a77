"""The reference for `deepy verify`: one process, in fp32, with nothing tuned."""

from dataclasses import dataclass

import torch

from megatron.config import Config, ParallelConfig, PrecisionConfig
from megatron.diagnostics.assembly import Assembly, perturb, relative_errors, total_norm
from megatron.diagnostics.step_setup import StepSetup
from megatron.engines import TorchEngine
from megatron.mpu import Mesh

FP32 = dict.fromkeys(PrecisionConfig.model_fields)
_PLAIN = dict.fromkeys(ParallelConfig.model_fields) | {
    "compile": False,
    "deterministic": True,  # or it would choose the attention kernel of the layout too
    "fused_kernels": [],
}


@dataclass(frozen=True)
class Comparison:
    """One step of a layout against the reference. Differences are relative."""

    loss: float
    expected_loss: float
    expected_metrics: dict[str, float]
    norm_difference: float
    gradient_differences: dict[str, float]
    """Each gradient's error, in backward order, so that a bug shows first where it arises."""
    unequal_copies: set[str]

    @property
    def loss_difference(self) -> float:
        return abs(self.loss - self.expected_loss) / (abs(self.expected_loss) or 1)

    @property
    def worst_gradient(self) -> tuple[str, float]:
        return max(self.gradient_differences.items(), key=lambda entry: entry[1])

    def mismatch(self, tolerance: float) -> str | None:
        """Describe the first difference above the tolerance, if any. NaN counts as one."""
        for name, difference in self.gradient_differences.items():
            if name in self.unequal_copies:
                return f"the first parameter that differs is {name}: its ranks' gradients differ"
            if not difference <= tolerance:
                return (
                    f"the first parameter that differs is {name}: its gradient is off by "
                    f"{difference:.1e} of its norm"
                )
        if not self.loss_difference <= tolerance:
            return f"the gradients agree, but the loss is off by {self.loss_difference:.1e}"
        if not self.norm_difference <= tolerance:
            return f"the gradients agree, but their norm is off by {self.norm_difference:.1e}"
        return None


def start(setup: StepSetup, mesh: Mesh, device: torch.device) -> TorchEngine:
    engine = setup.engine(mesh, device)
    if not setup.weights:
        perturb(shard for shard in engine.model.shards if len(shard.spec.shape) == 1)
    return engine


class Reference:
    """The one-process run, which updates with the layout's gradients in place of its own.

    So both keep the same weights. AdamW would otherwise blow rounding up within a few steps.
    """

    def __init__(self, setup: StepSetup, device: torch.device) -> None:
        config, batching = setup.config, setup.batching
        plain = config.updated(
            **_PLAIN | FP32,
            train_batch_size=batching.size,
            train_micro_batch_size_per_gpu=batching.micro if _routes_by_batch(config) else 1,
            gradient_accumulation_steps=None,
        )
        own = StepSetup(plain, setup.weights, world_size=1)
        # Another device's compiler would share its bugs with the layout.
        self.engine = start(own, Mesh(), device if device.type == "cuda" else torch.device("cpu"))
        self._batches = own.batches(self.engine.model, own.batching)

    def skip(self) -> None:
        next(self._batches)

    def follow(self, layout: Assembly, loss: float, norm: float) -> Comparison:
        engine = self.engine
        engine.accumulate(next(self._batches))
        gradients = {
            shard.name: gradient
            for shard in reversed(engine.model.shards)
            if (gradient := shard.values.grad) is not None
        }
        differences = relative_errors(layout.tensors, gradients)
        for name, gradient in gradients.items():
            gradient.copy_(layout.tensors[name])
        true_norm, result = total_norm(layout.tensors), engine.update()
        return Comparison(
            loss=loss,
            expected_loss=float(result.loss),
            expected_metrics={name: float(value) for name, value in result.metrics.items()},
            norm_difference=abs(norm - true_norm) / (true_norm or 1),
            gradient_differences=differences,
            unequal_copies=layout.unequal_copies,
        )


def _routes_by_batch(config: Config) -> bool:
    return config.model.is_moe and config.model.moe_router_type == "sinkhorn"
