"""What the layers of one forward pass share besides the activations."""

import torch
from torch import Tensor, nn


class Context:
    """One micro-batch on its way through the layers.

    A plain class on purpose: FSDP searches tuples and dataclasses for tensors to cast and hook.
    """

    def __init__(
        self,
        tokens: Tensor,
        labels: Tensor | None = None,
        *,
        first_sample: int = 0,
        gradient_scale: Tensor | None = None,
        positions: Tensor | None = None,
        select: Tensor | None = None,
    ) -> None:
        self.tokens = tokens
        """[batch, length]. Later pipeline stages read only its shape."""
        self.labels = labels
        """With labels the model returns the summed loss, and without them logits."""
        self.first_sample = first_sample
        """The number of the first row among all the samples of the run. It seeds dropout."""
        self.gradient_scale = gradient_scale
        """The factor that the loss will be multiplied by before the backward pass."""
        self.continues = positions is not None
        """These tokens follow those in the key/value cache, each row at its own positions."""
        if positions is None:
            positions = torch.arange(tokens.shape[1], device=tokens.device).unsqueeze(0)
        self.positions = positions
        """[batch or 1, length]."""
        self.select = select
        """Indices into the flattened tokens. When given, only these get logits."""

        self.cross_entropies: list[Tensor] = []
        """The head adds the summed loss here, without any penalty."""
        self.moe_losses: list[Tensor] = []

        # The model fills these in on a copy, which lives no longer than the activations.
        self.rotary: tuple[Tensor, Tensor] | None = None
        self.bias_table: Tensor | None = None
        self.noise: Tensor | None = None


class Layer(nn.Module):
    """A step of the model's sequence that is called with the context: `layer(x, context)`."""
