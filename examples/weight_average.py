"""A callback that keeps an exponential moving average of the weights.

    plugins: [examples/weight_average.py]
    callbacks: [{type: weight_average, decay: 0.999}]

The average is saved in every checkpoint, and resumes on any layout. This command writes it as a
model that `deepy generate` and `deepy export` load:

    deepy checkpoints average SAVE --last 1 --state weight_average.average --output averaged
"""

from typing import Any

from pydantic import Field
from torch import Tensor

from megatron.engines.gradients import sum_of_squares
from megatron.mpu import Shard
from megatron.training.callbacks import Callback, CallbackSpec, Trainer, register


@register("weight_average")
class WeightAverageSpec(CallbackSpec):
    decay: float = Field(0.999, ge=0, lt=1)
    """The share of the average that each step keeps."""

    def build(self) -> Callback:
        return WeightAverage(self.decay)


class WeightAverage(Callback):
    """Each rank averages its own shards of the fp32 master weights, with no collective."""

    def __init__(self, decay: float) -> None:
        self.decay = decay
        self.steps = 0
        self.average: dict[Shard, Tensor] = {}

    def on_start(self, trainer: Trainer) -> None:
        if not self.average:  # otherwise a checkpoint has supplied it
            self.average = {shard: shard.values.clone() for shard in trainer.model.trained_shards}

    def after_step(self, trainer: Trainer) -> None:
        self.steps += 1
        # Adam's bias correction: the weights from before the first step get no share.
        rate = (1 - self.decay) / (1 - self.decay**self.steps)
        for shard, average in self.average.items():
            average.lerp_(shard.values, rate)
        if trainer.is_logged_step:
            trainer.log({"distance_from_average": self.distance(trainer)})

    def distance(self, trainer: Trainer) -> Tensor:
        """The norm of weights minus average. `owned_parts` gives each value to exactly one rank."""
        parts = [
            part
            for shard, average in self.average.items()
            for part in shard.owned_parts(shard.values - average)
        ]
        return trainer.model.mesh.world.sum_(sum_of_squares(parts, trainer.model.device)).sqrt()

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self.steps, "average": self.average}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.steps, self.average = state["steps"], state["average"]
