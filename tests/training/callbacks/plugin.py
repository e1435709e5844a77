"""A plugin whose callbacks the tests watch and steer."""

import math

import torch

from megatron.training.callbacks import Callback, CallbackSpec, register


@register("recorder")
class RecorderSpec(CallbackSpec):
    requests: dict[str, str] = {}
    """For an entry of the trace, such as `after_step 2`: `save`, `evaluation` or `stop`."""
    prints: bool = False

    def build(self):
        return Recorder(self)


class Recorder(Callback):
    """Keeps a state of every kind, which depends on every loss, update and validation."""

    def __init__(self, spec):
        self.spec = spec
        self.state = {"best": math.inf, "losses": [], "valid": [], "count": torch.tensor(0)}

    def note(self, trainer, hook, step=None):
        entry = f"{hook} {step or trainer.step}"
        if self.spec.prints:
            print(f"hook: {entry}")
        if request := self.spec.requests.get(entry):
            getattr(trainer, f"request_{request}")(*["enough"] * (request == "stop"))

    def on_start(self, trainer):
        zeros = {s: torch.zeros_like(s.values, dtype=torch.bfloat16) for s in trainer.model.shards}
        self.state.setdefault("sums", zeros)
        self.note(trainer, "on_start")

    def before_step(self, trainer, batch):
        self.state["count"] += 1  # while the last step's checkpoint is still being written
        self.note(trainer, "before_step")

    def before_update(self, trainer, batch):
        self.note(trainer, "before_update")

    def after_step(self, trainer):
        for shard, total in self.state["sums"].items():
            total += shard.values
        trainer.log({"count": self.state["count"]})
        self.note(trainer, "after_step")

    def on_loss(self, trainer, step, loss, skipped):
        self.state["losses"].append(loss)
        self.note(trainer, "on_loss", step)

    def on_save(self, trainer):
        self.note(trainer, "on_save")

    def on_evaluation(self, trainer, evaluation):
        if not evaluation.final:
            self.state["valid"].append(evaluation.loss)
            trainer.log({"validations": len(self.state["valid"])})
        self.note(trainer, f"on_evaluation {evaluation.split}")

    def on_end(self, trainer):
        self.note(trainer, "on_end")

    def on_exit(self, trainer):
        self.note(trainer, "on_exit")

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@register("faulty")
class FaultySpec(CallbackSpec):
    mistake: str

    def build(self):
        return None if self.mistake == "build" else Faulty(self.mistake)


class Faulty(Callback):
    def __init__(self, mistake):
        self.mistake = mistake

    def on_start(self, trainer):
        self.shard = trainer.model.shards[0]
        if self.mistake == "log":
            trainer.log({"valid_loss": 0})

    def state_dict(self):
        return {
            "object": {"a": object()},
            "tuple": {"a": (1, 2)},
            "nested": {"a": [torch.ones(1)]},
            "key": {"a:b": 1},
            "dtype": {"a": torch.ones(1, dtype=torch.complex64)},
            "shape": {"a": {self.shard: torch.ones(1)}},
        }[self.mistake]
