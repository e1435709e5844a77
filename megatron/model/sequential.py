"""Running a flat sequence of layers."""

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, nn

from megatron.model.context import Context, Layer

_ALL_LAYERS = slice(None)


class Lambda(nn.Module):
    """A function as a layer."""

    def __init__(self, func: Callable[[Any], Any]) -> None:
        super().__init__()
        self.func = func

    def forward(self, x: Any) -> Any:
        return self.func(x)


def recursive_setattr(
    m: Any,
    attr: str,
    value: Any,
    assert_type: type | None = None,
    type_filter: type | tuple[type, ...] | None = None,
) -> None:
    """Set `attr` on every module in `m`, a module or a list of them, that already has it."""
    if assert_type is not None and not isinstance(value, assert_type):
        raise TypeError(f"{attr} must be of type {assert_type.__name__}, not {value!r}")
    for root in [m] if isinstance(m, nn.Module) else m:
        for module in root.modules():
            if hasattr(module, attr) and isinstance(module, type_filter or object):
                setattr(module, attr, value)


class SequentialWrapper(nn.Module):
    """Calls each layer on the output of the one before.

    In training, each `activation_checkpoint_interval` blocks go through one call of
    `activation_checkpoint_func(run, *x)`. Blocks are the layers of the class `parent_class_name`.
    """

    def __init__(
        self,
        layers: Iterable[nn.Module] | Mapping[str, nn.Module],
        activation_checkpoint_interval: int,
        activation_checkpoint_func: Callable[..., Any],
        parent_class_name: str | None = None,
    ) -> None:
        super().__init__()
        named = isinstance(layers, Mapping)
        self.sequential = nn.Sequential(OrderedDict(layers)) if named else nn.Sequential(*layers)  # type: ignore[arg-type]
        self.activation_checkpoint_interval = activation_checkpoint_interval
        self.activation_checkpoint_func = activation_checkpoint_func
        self.parent_class_name = parent_class_name
        self.batch_fn: Callable[[Any], Any] | None = None

    def set_batch_fn(self, fn: Callable[[Any], Any]) -> None:
        """Have `fn` turn what `forward` is given into the first layer's input."""
        self.batch_fn = fn

    def inference_mode(self, use_cache: bool = True) -> None:
        self.eval()
        self.clear_cache()
        recursive_setattr(self, "use_cache", use_cache, assert_type=bool)

    def train_mode(self) -> None:
        self.train()
        self.clear_cache()
        recursive_setattr(self, "use_cache", False)

    def clear_cache(self) -> None:
        recursive_setattr(self, "layer_past", None)

    def forward(
        self,
        forward_input: Any,
        curriculum_seqlen: int | None = None,
        labels: Tensor | None = None,
        neox_args: object = None,
        return_moe_losses: bool = False,
        *,
        context: Context | None = None,
        part: slice = _ALL_LAYERS,
    ) -> Any:
        x = self.batch_fn(forward_input) if self.batch_fn else forward_input
        if curriculum_seqlen:
            x, labels = shorten(x, curriculum_seqlen), shorten(labels, curriculum_seqlen)
        x, context = self.begin(x, labels, context)
        for checkpointed, layers in self._runs(list(self.sequential)[part]):
            run = partial(_run, layers, context)
            inputs = x if isinstance(x, tuple) else (x,)
            x = self.activation_checkpoint_func(run, *inputs) if checkpointed else run(*inputs)
        return (x, context.moe_losses if context else []) if return_moe_losses else x

    def begin(
        self, x: Any, labels: Tensor | None, context: Context | None
    ) -> tuple[Any, Context | None]:
        """The first layer's input and the pass's context. A model fills the context in here."""
        return x, context

    def _runs(self, sequence: list[nn.Module]) -> Iterator[tuple[bool, list[nn.Module]]]:
        interval = self.activation_checkpoint_interval
        if not (interval and self.training and torch.is_grad_enabled()):
            yield False, sequence
            return
        for checkpointed, group in groupby(sequence, self._is_block):
            layers = list(group)
            for start in range(0, len(layers), interval):
                yield checkpointed, layers[start : start + interval]

    def _is_block(self, layer: nn.Module) -> bool:
        if self.parent_class_name is None:
            return next(layer.parameters(), None) is not None
        # FSDP gives a module a subclass of its own class.
        return any(kind.__name__ == self.parent_class_name for kind in type(layer).__mro__)


def shorten(batch: Any, length: int) -> Any:
    """Cut [batch, length] tensors, and the square masks among them, to their first positions."""
    if isinstance(batch, tuple):
        return tuple(shorten(part, length) for part in batch)
    if batch is None:
        return None
    return batch[..., :length, :length] if batch.ndim == 4 else batch[:, :length]


def _run(layers: list[nn.Module], context: Context | None, *inputs: Any) -> Any:
    x = inputs[0] if len(inputs) == 1 else inputs
    for layer in layers:
        x = layer(x, context) if isinstance(layer, Layer) else layer(x)
    return x
