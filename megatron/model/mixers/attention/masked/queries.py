"""Where the queries of a micro-batch stand among the keys."""

import numpy as np
import torch
from torch import Tensor

from megatron.backends.host_to_device import Indices, to_device


class Queries:
    """Rows of `length` keys, with a query at each of the rising `places`, or at every place.

    `positions` is [batch, length], and 0 where a document starts. Without it a row is one document.
    """

    def __init__(
        self,
        length: int,
        device: torch.device,
        places: tuple[int, ...] | None = None,
        positions: Indices | None = None,
    ) -> None:
        self.length = length
        self.device = device
        self.host_places = np.arange(length) if places is None else np.array(places)
        self.host_starts: Indices | None = None
        """[batch, queries]: the place of the first token of each query's document."""
        if positions is not None:
            starts = np.maximum.accumulate(np.where(positions == 0, np.arange(length), 0), axis=1)
            self.host_starts = starts[:, self.host_places]
        self.places = None if places is None else self._send(self.host_places)
        self.starts = None if self.host_starts is None else self._send(self.host_starts)

    @property
    def are_plain(self) -> bool:
        """Whether query i sees keys 0 to i."""
        return self.places is None and self.starts is None

    def locate(self, row: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        """The positions, counted from the start of the query's document, of both. Elementwise."""
        place = self.place_of(query)
        if self.starts is None:
            return place, key
        start = self.starts[row, query.clamp(max=self.starts.shape[1] - 1)]
        return place - start, key - start

    def place_of(self, query: Tensor) -> Tensor:
        # A kernel's last tile may overhang the queries.
        places = self.places
        return query if places is None else places[query.clamp(max=places.shape[0] - 1)]

    def _send(self, indices: Indices) -> Tensor:
        return to_device(indices.astype(np.int32), self.device)
