"""A plugin with a recurrent mixer, a feed-forward layer and two blocks."""

import torch

from megatron.config.registry import ALL_FEATURES, register
from megatron.model import (
    Block,
    BlockSpec,
    Cost,
    FeedForward,
    FeedForwardSpec,
    Mixer,
    MixerSpec,
    Norm,
)
from megatron.mpu import ColumnParallelLinear, RowParallelLinear


class Projections:
    def cost(self, model, workload):
        return Cost(flops=4 * model.hidden_size**2)


def projections(args):
    hidden, parallel = args.config.hidden_size, args.parallel
    return ColumnParallelLinear(hidden, hidden, parallel), RowParallelLinear(
        hidden, hidden, parallel
    )


@register("running_mean")
class RunningMeanSpec(Projections, MixerSpec):
    supports = frozenset({"tensor", "sequence", "pipeline"})

    def build(self, args):
        return RunningMean(args)


@register("cached_running_mean")
class CachedRunningMeanSpec(RunningMeanSpec):
    supports = frozenset({"decoding"})


@register("not_a_mixer")
class NotAMixerSpec(RunningMeanSpec):
    def build(self, args):
        return torch.nn.Identity()


@register("no_forward")
class NoForwardSpec(RunningMeanSpec):
    def build(self, args):
        return Mixer(args)


class RunningMean(Mixer):
    """Any padding that reached its state would stay there."""

    def __init__(self, args):
        super().__init__(args)
        self.up, self.down = projections(args)

    @property
    def output_layer(self):
        return self.down

    def new_state(self):
        return {"sum": 0}

    def features(self, x, context):
        sums = self.up(x).unflatten(0, context.tokens.shape).cumsum(1)
        if context.state is not None:
            sums = sums + context.state["sum"]
            context.state["sum"] = sums.take_along_dim(context.lengths[:, None, None] - 1, 1)
        return (sums / (context.positions[..., None] + 1)).flatten(0, 1)


@register("penalised")
class PenalisedSpec(Projections, FeedForwardSpec):
    supports = ALL_FEATURES
    penalty: float = 0.1

    def build(self, args):
        return Penalised(self.penalty, args)


class Penalised(FeedForward):
    def __init__(self, penalty, args):
        super().__init__(args)
        self.penalty = penalty
        self.up, self.down = projections(args)

    def forward(self, x, context):
        inner = self.up(x).tanh()
        return self.down(context.with_auxiliary_loss(inner, self.penalty * inner.square().sum()))


@register("post_norm")
class PostNormSpec(BlockSpec):
    supports = ALL_FEATURES

    def build(self, args):
        return PostNorm(self, args)


class PostNorm(Block):
    def __init__(self, spec, args):
        super().__init__(args)
        self.attention, self.mlp = spec.mixer.build(args), spec.feed_forward.build(args)
        self.first, self.second = (
            Norm(args.config, args.config.hidden_size, args.parallel.axis) for _ in range(2)
        )

    def before_mlp(self, x, context):
        x = self.first(x + self.dropout(self.attention(x, context), context, 0))
        return x, x

    def after_mlp(self, x, output, context):
        return self.second(super().after_mlp(x, output, context))


@register("mixer_only")
class MixerOnlySpec(PostNormSpec):
    @property
    def branches(self):
        return (self.mixer,)

    def build(self, args):
        return MixerOnly(self, args)


class MixerOnly(Block):
    def __init__(self, spec, args):
        super().__init__(args)
        self.attention = spec.mixer.build(args)

    def before_mlp(self, x, context):
        return x + self.attention(x, context), x
