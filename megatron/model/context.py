"""What the layers of one forward pass share besides the activations."""

import copy
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from megatron.backends.host_to_device import Indices, to_device
from megatron.config.task import Objective
from megatron.model.context_parallel import own_places, zigzag_split
from megatron.mpu import ALONE, Axis, TensorParallel

_T = TypeVar("_T")


class SharedPrefixes(NamedTuple):
    """A packed row that holds only once what two sequences begin with, such as a pair's prompt.

    Core attention runs on the expanded row, in which every sequence is whole.
    """

    expand: Tensor
    """For each token of the expanded row, its index in the row."""
    compact: Tensor
    """For each token of the row, its first index in the expanded row."""
    documents: Indices
    """[1, expanded length]: the expanded row's positions, on the host."""


class TreeRows(NamedTuple):
    """Sequences of a `PrefixTree` that share one attention call, as indices into its row."""

    queries: Indices
    """[sequences, queries], padded on the right."""
    keys: Indices
    """[sequences, length], padded on the right."""
    query_positions: Indices | None
    """Shaped like `queries`. None where every token is a query."""


class PrefixTree(NamedTuple):
    """For inference: a row that holds each distinct prefix of many sequences once."""

    groups: Sequence[TreeRows]
    outputs: Indices
    """For each token of the row, its index among the groups' flattened queries."""


class Context:
    """One micro-batch's tokens, labels and positions, which every layer is given.

    A plain class on purpose: FSDP searches tuples and dataclasses for tensors to cast and hook.
    """

    def __init__(
        self,
        tokens: Tensor,
        labels: Tensor | None = None,
        *,
        first_sample: int = 0,
        samples: Tensor | None = None,
        gradient_scale: Tensor | None = None,
        positions: Tensor | None = None,
        lengths: Tensor | None = None,
        select: Tensor | None = None,
        documents: Tensor | Indices | None = None,
        context_axis: Axis = ALONE,
    ) -> None:
        self.tokens = tokens
        """[batch, length]. Later pipeline stages read only its shape."""
        self.labels = labels
        """Shaped like `tokens`: the targets, negative where a token has no loss."""
        self.first_sample = first_sample
        """The number of the first row among all the samples of the run. It seeds dropout."""
        self.samples = samples
        """Each token's sample number, shaped like `tokens`, where a row holds several samples."""
        self.objective: Objective | None = None
        """The objective whose `Loss` the model returns. The engine sets it."""
        self.example_loss: Callable[[Tensor], Any] | None = None
        """Computes the `Loss` of a sequence head's outputs against the examples' targets."""
        self.head_output: Callable[[Any, Tensor], Any] | None = None
        """Computes a language model's result, from its head and the final norm's output."""
        self.soft_targets: Callable[[], Any] | None = None
        """Returns the teacher's `SoftTargets` for this rank's tokens, on the last stage."""
        self.shared_prefixes: SharedPrefixes | None = None
        self.prefix_tree: PrefixTree | None = None
        self.gradient_scale = gradient_scale
        """The factor that the loss will be multiplied by before the backward pass."""
        self.context_axis = context_axis
        """The context ranks that share the rows. `tokens` and `labels` are this rank's chunks."""
        self.whole_rows: tuple[Tensor, Tensor] | None = None
        """The tokens and labels before they were split over the context ranks."""
        self.row_length = tokens.shape[1] * context_axis.size
        self.places = own_places(self.row_length, context_axis, tokens.device)
        """[length]: each token's index in its whole row."""
        self.documents = documents.cpu().numpy() if isinstance(documents, Tensor) else documents
        """The whole rows' positions, on the host, where the rows hold several documents.

        They count up from 0 in each document."""
        self.continues = positions is not None
        """Whether these tokens follow those in the decoding state."""
        if self.documents is not None:
            positions = zigzag_split(to_device(self.documents, tokens.device), context_axis).long()
        elif positions is None:
            positions = self.places.unsqueeze(0)
        self.positions = positions
        """[batch or 1, length]. They restart from 0 with each document."""
        self._lengths = lengths
        self.select = select
        """Indices into the flattened whole rows. When given, only these tokens get outputs."""
        self.moe_losses: list[Tensor] = []
        """The auxiliary losses, for a caller that gave no `gradient_scale`."""

        # The model fills these in on a copy, which lives no longer than the activations.
        self.cache: dict[Hashable, Any] = {}
        """Values that outlive a layer's call, but not the pass."""
        self.fused_loss: Tensor | None = None
        """The head's fused cross-entropy, which an objective may not change."""
        self.bias_table: Tensor | None = None
        self.dropout_keys: Tensor | None = None
        # Each mixer and feed-forward layer gets these on a copy of its own.
        self.prepared: Any = None
        """What the layer's `prepare` returned."""
        self.state: Any = None
        """What the layer's `new_state` returned, when decoding with a cache."""

    @property
    def lengths(self) -> Tensor:
        """[batch]: the tokens in each row before its padding. Only prompts are padded."""
        if self._lengths is not None:
            return self._lengths
        return torch.full(self.tokens.shape[:1], self.row_length, device=self.tokens.device)

    def __copy__(self) -> "Context":
        """A shallow copy, faster than the default one. Every layer takes two for each token."""
        own = object.__new__(type(self))
        own.__dict__ = self.__dict__.copy()
        return own

    def for_new_pass(self) -> "Context":
        own = copy.copy(self)
        own.cache = {}
        return own

    def shared(self, make: Callable[..., _T], *args: Hashable) -> _T:
        """`make(context, *args)`, computed once for all layers of the pass. Use it in `prepare`."""
        key = (make, *args)
        if key not in self.cache:
            self.cache[key] = make(self, *args)
        return self.cache[key]

    def with_auxiliary_loss(self, x: Tensor, loss: Tensor) -> Tensor:
        """Return `x`, and also train on `loss` when the backward pass reaches the result.

        `loss` is summed over tokens, and the ranks' values add up. It works on any pipeline stage,
        and is no part of the logged loss.
        """
        if self.gradient_scale is not None:
            return _AuxiliaryLoss.apply(x, loss, self.gradient_scale)
        self.moe_losses.append(loss)
        return x


class _AuxiliaryLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, loss: Tensor, scale: Tensor) -> Tensor:
        ctx.scale = scale.to(loss).view_as(loss)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, ctx.scale.clone(), None


class Layer(nn.Module):
    """A step of the model's sequence that is called with the context: `layer(x, context)`."""


def gather_selected(
    x: Tensor,
    context: Context,
    parallel: TensorParallel,
    before: Callable[[Tensor], Tensor] = lambda rows: rows,
) -> Tensor:
    """Gather the states of `context.select` on every rank that shares their rows.

    `before` runs on the rank that holds each token. Tensor ranks must then each take the gradient
    of the whole loss, as they do between any two layers. Context ranks must each take that of an
    equal share, since their gradients are summed.
    """
    select = context.select
    assert select is not None
    if not parallel.sequence and context.context_axis.size == 1:
        return before(x.index_select(0, select))
    rows = torch.arange(len(context.tokens), device=x.device)[:, None]
    held = parallel.own_tokens((rows * context.row_length + context.places).flatten())
    nearest = torch.searchsorted(held, select).clamp(max=len(held) - 1)
    states = before(x.index_select(0, nearest)).masked_fill((held[nearest] != select)[:, None], 0)
    if parallel.sequence:
        states = TensorParallel(parallel.axis).leave(states)
    across = TensorParallel(context.context_axis)
    return across.enter(across.leave(states))
