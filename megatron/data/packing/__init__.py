"""The values of `pack_impl`: how documents become samples. All but `best_fit` are GPT-NeoX's.

The order is defined by the calls made on a `RandomState`, whose stream NumPy never changes.
"""

from megatron.config.data import PackImpl
from megatron.data.packing.base import WHOLE_EPOCHS, Corpus, Order, Packing, Passage
from megatron.data.packing.whole_documents import BestFit, PackedUntilOverflow, Unpacked
from megatron.data.packing.windows import PackedEpochs, PackedWindows

__all__ = ["Corpus", "Order", "Packing", "Passage", "pack"]

_PACKINGS: dict[PackImpl, type[Packing]] = {
    "packed": PackedWindows,
    "unpacked": Unpacked,
    "pack_until_overflow": PackedUntilOverflow,
    "best_fit": BestFit,
}


def pack(
    corpus: Corpus, pack_impl: PackImpl, seq_length: int, allow_chopped: bool, revision: int
) -> Packing:
    joins_epochs = pack_impl == "packed" and revision >= WHOLE_EPOCHS
    kind = PackedEpochs if joins_epochs else _PACKINGS[pack_impl]
    return kind(corpus, seq_length, allow_chopped, revision)
