"""What the layers of one forward pass share besides the activations."""

from collections.abc import Callable

from torch import Tensor, nn

from megatron.backends.host_to_device import Indices, to_device
from megatron.model.context_parallel.ulysses import Ulysses
from megatron.model.context_parallel.zigzag import own_places, zigzag_split
from megatron.model.mixers.attention.masked import MaskMetadata, MaskMetadataCache
from megatron.mpu import ALONE, Axis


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
        samples: Tensor | None = None,
        gradient_scale: Tensor | None = None,
        positions: Tensor | None = None,
        select: Tensor | None = None,
        documents: Tensor | Indices | None = None,
        cut_over: Axis = ALONE,
    ) -> None:
        self.tokens = tokens
        """[batch, length]. Later pipeline stages read only its shape."""
        self.labels = labels
        """With labels the model returns the summed loss, and without them logits."""
        self.first_sample = first_sample
        """The number of the first row among all the samples of the run. It seeds dropout."""
        self.samples = samples
        """Like `tokens`, where a row holds several samples: the number of each token's own."""
        self.objective: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None
        """From a sequence head's outputs to what is differentiated, and to the summed loss."""
        self.gradient_scale = gradient_scale
        """The factor that the loss will be multiplied by before the backward pass."""
        self.cut_over = cut_over
        """The context ranks that share the rows. `tokens` and `labels` are this one's stripes."""
        self.row_length = tokens.shape[1] * cut_over.size
        self.places = own_places(self.row_length, cut_over, tokens.device)
        """[length]: where in their rows the tokens stand."""
        self.documents = documents.cpu().numpy() if isinstance(documents, Tensor) else documents
        """The uncut rows' positions, which restart from 0 with each document. Kept on the host."""
        self.continues = positions is not None
        """These tokens follow those in the key/value cache, each row at its own positions."""
        if self.documents is not None:
            positions = zigzag_split(to_device(self.documents, tokens.device), cut_over).long()
        elif positions is None:
            positions = self.places.unsqueeze(0)
        self.positions = positions
        """[batch or 1, length]."""
        self.select = select
        """Indices into the flattened uncut rows. When given, only these tokens get outputs."""

        self.cross_entropies: list[Tensor] = []
        """The head adds the summed loss here, without any penalty."""
        self.moe_losses: list[Tensor] = []

        # The model fills these in on a copy, which lives no longer than the activations.
        self.rotary: tuple[Tensor, Tensor] | None = None
        self.bias_table: Tensor | None = None
        self.dropout_keys: Tensor | None = None
        self.exchange: Ulysses | None = None
        self.plans: MaskMetadataCache | None = None
        self.expert_splits: dict[nn.Module, list] = {}
        """By block with expert ranks: the sizes of its all-to-alls in this pass."""
        # And each layer's attention this, on a copy of its own.
        self.plan: MaskMetadata | None = None


class Layer(nn.Module):
    """A step of the model's sequence that is called with the context: `layer(x, context)`."""
