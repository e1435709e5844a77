"""What a layer costs. MFU, the pipeline partition and `deepy plan` all read it from here."""

from typing import NamedTuple


class LayerLayout(NamedTuple):
    """The parallel sizes that split a layer."""

    tensor: int = 1
    context: int = 1
    expert: int = 1
    sequence_parallel: bool = False


class Workload(NamedTuple):
    """The sequence length, layout and device for which a layer is asked its cost."""

    length: int
    layout: LayerLayout = LayerLayout()
    value_bytes: int = 2
    """The size of one activation in the compute dtype."""
    device: str = "cuda"
    """`cpu`, `cuda`, or for Trainium `xla` or `neuron`."""
    compiled: bool = True
    fp8: bool = False

    def residual_width(self, hidden_size: int) -> float:
        """A tensor rank's values of the residual stream, per token of its micro-batch."""
        return hidden_size / (self.layout.tensor if self.layout.sequence_parallel else 1)


class ActivationBytes(NamedTuple):
    """A layer's activation bytes per token, on one rank."""

    saved: float
    """Saved for the backward pass."""
    selective: float
    """Saved under `selective_recompute`: the outputs of matmuls and of attention."""
    temporary: float
    """Held on top of what is saved, during the layer's own backward pass."""
    deferred: float
    """Matmul inputs and output gradients, which zero-bubble schedules hold for weight gradients."""


class Traffic(NamedTuple):
    """The bytes per token that one rank passes to collectives in a forward pass, by axis."""

    tensor: float = 0
    """All-gathered or reduce-scattered. An all-reduce is one of each, so it counts twice."""
    context: float = 0
    """The bytes of the context ranks' all-to-alls."""
    expert: float = 0
    """The bytes of the expert ranks' all-to-alls."""


class Cost(NamedTuple):
    """A layer's cost per token. Only `flops` is required."""

    flops: float
    """The matmul FLOPs of a forward pass through the whole, unsplit layer.

    A multiply-add is 2, so a matrix costs twice its size. Causal attention counts only the keys
    that a query sees. The backward pass is taken to cost twice as much again.
    """
    weightless_flops: float = 0
    """The part of `flops` that multiplies activations by activations, as attention's scores do."""
    idle_weights: int = 0
    """The weights that a token is not multiplied by: those of the experts that it skips."""
    repeated_flops: float = 0
    """The FLOPs on top of `flops` that tensor ranks spend on weights which several of them hold."""
    memory: ActivationBytes | None = None
    """The activation memory. By default, that of an MLP with as many weights."""
    traffic: Traffic | None = None
    """The bytes sent. By default, those of a column-parallel and a row-parallel matrix."""

    @property
    def active_weights(self) -> int:
        """The weights that a token is multiplied by."""
        return round((self.flops - self.weightless_flops) / 2)

    def memory_or_default(self, hidden_size: int, workload: Workload) -> ActivationBytes:
        # Each matrix has the residual stream on one side. These are the values on the other.
        inner = self.active_weights / hidden_size / workload.layout.tensor
        values = (hidden_size + inner, hidden_size + inner, inner, 2 * hidden_size + inner)
        return self.memory or ActivationBytes(*(count * workload.value_bytes for count in values))

    def traffic_or_default(self, hidden_size: int, workload: Workload) -> Traffic:
        return self.traffic or Traffic(tensor=2 * hidden_size * workload.value_bytes)
