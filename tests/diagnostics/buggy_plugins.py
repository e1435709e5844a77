"""A plugin of each kind. Each is correct until its key `bug` names a mistake."""

import os
import random
import time

import torch
import torch.nn.functional as F

from megatron.config.model import Cost, FeedForwardSpec, MixerSpec
from megatron.config.optim import OptimizerSpec
from megatron.config.registry import register
from megatron.data import DataSource, Sample
from megatron.model import FeedForward, Mixer
from megatron.mpu import ColumnParallelLinear, ParamSpec, RowParallelLinear
from megatron.objectives import TokenObjective
from megatron.training.callbacks import Callback, CallbackSpec


@register("shift")
class ShiftSpec(MixerSpec):
    supports = frozenset({"tensor", "context", "documents", "decoding"})
    bug: str = ""

    def cost(self, model, workload):
        return Cost(flops=4 * model.hidden_size**2 * {"dear": 3, "cheap": 0.5}.get(self.bug, 1))

    def build(self, args):
        return Shift(self.bug, args)


class Shift(Mixer):
    """Adds the previous token's values. Its claim to context parallelism is always false."""

    def __init__(self, bug, args):
        super().__init__(args)
        self.bug, hidden = bug, args.config.hidden_size
        self.up = ColumnParallelLinear(hidden, hidden, args.parallel)
        self.down = RowParallelLinear(hidden, hidden, args.parallel)
        is_summed = bug != "no all-reduce"
        self.declare(
            "gain", ParamSpec.replicated((1,), "ones", self.parallel.axis, partial=is_summed)
        )

    def new_state(self):
        return {}

    def forward(self, x, context):
        values = self.up(x).view(*context.tokens.shape, -1)
        previous = F.pad(values, (0, 0, 1, 0))[:, :-1]
        if context.continues:
            previous = context.state["last"]
        if context.state is not None and not (self.bug == "stale cache" and context.continues):
            last = context.lengths[:, None, None] - 1
            kept = values.take_along_dim(last, 1)
            context.state["last"] = values[:, -1:] if self.bug == "caches padding" else kept
        if self.bug == "looks ahead":
            previous = F.pad(values, (0, 0, 0, 1))[:, 1:]
        if self.bug == "crosses rows":
            previous = F.pad(values.flatten(0, 1), (0, 0, 1, 0))[:-1].view_as(values)
        elif self.bug != "crosses documents":
            previous = previous * (context.positions[..., None] > 0)
        if self.bug == "fp32":
            previous = previous * torch.ones(previous.shape)
        if self.bug == "crashes":
            os._exit(7)
        if self.bug == "hangs":
            time.sleep(1000)
        if self.bug == "raises":
            previous = previous.view(7, 11, 13)
        return self.down((values + self.gain * previous).flatten(0, 1))


@register("counting")
class CountingSpec(FeedForwardSpec):
    bug: str = ""

    def cost(self, model, workload):
        return Cost(flops=2 * model.hidden_size**2)

    def build(self, args):
        return Counting(self.bug, args)


class Counting(FeedForward):
    """Its output grows with the number of updates."""

    def __init__(self, bug, args):
        super().__init__(args)
        hidden = args.config.hidden_size
        self.linear = ColumnParallelLinear(hidden, hidden, args.parallel)
        if bug == "unsaved":
            self.updates = 0
        else:
            self.declare(
                "updates", ParamSpec.replicated((1,), "zeros", self.parallel.axis, role="state")
            )

    def forward(self, x, context):
        return (self.linear(x) * (1 + self.updates)).to(x.dtype)

    def update_state(self, skipped):
        self.updates += 1


@register("scaled")
class Scaled(TokenObjective):
    metrics = ("confidence",)
    bug: str = ""

    def token_losses(self, tokens):
        losses, confidence = -tokens.log_prob, tokens.log_prob.exp()
        if self.bug == "loss of the micro-batch":
            losses = losses / losses.numel()
        if self.bug == "metric of the micro-batch":
            confidence = confidence * confidence.numel()
        return losses, {"confidence": confidence}


@register("momentum")
class MomentumSpec(OptimizerSpec):
    is_elementwise = True
    bug: str = ""

    def build(self, groups, lr):
        return Momentum(groups, lr, self.bug)


@register("normalized")
class NormalizedSpec(OptimizerSpec):
    """Needs whole weights, and does not claim otherwise."""

    def build(self, groups, lr):
        return Momentum(groups, lr, "normalizes a shard")


class Momentum(torch.optim.Optimizer):
    def __init__(self, groups, lr, bug):
        super().__init__(groups, {"lr": lr})
        self.bug, self.unsaved = bug, {}

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in group["params"]:
                state = self.state[weight]
                if self.bug == "unsaved":
                    state = self.unsaved.setdefault(weight, {})
                velocity = state.setdefault("velocity", torch.zeros_like(weight))
                velocity.mul_(0.9).add_(weight.grad)
                size = velocity.norm() + 1e-12 if self.bug == "normalizes a shard" else 1
                weight.sub_(group["lr"] * velocity / size)


@register("counter")
class Counter(DataSource):
    bug: str = ""

    def sample(self, request):
        rng = random if self.bug == "impure" else random.Random(request.number)
        return Sample([rng.randrange(100) for _ in range(request.seq_length + 1)])


@register("tally")
class TallySpec(CallbackSpec):
    bug: str = ""

    def build(self):
        return Tally(self.bug)


class Tally(Callback):
    """Counts the tokens. `began` differs between runs, which is no bug."""

    def __init__(self, bug):
        self.bug, self.tokens, self.began = bug, 0, time.time()

    def before_step(self, trainer, batch):
        count = batch.loss_tokens()
        self.tokens += int(
            count if self.bug == "one rank's" else trainer.model.mesh.data.sum_(count)
        )

    def state_dict(self):
        return {} if self.bug == "unsaved" else {"tokens": self.tokens}

    def load_state_dict(self, state):
        self.tokens = state["tokens"]
