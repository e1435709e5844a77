"""Which parameters an optimizer without ZeRO holds. Its file numbers them, and names none."""

from collections.abc import Iterator, Mapping
from itertools import groupby

from megatron.checkpoint.neox.names import RPE_TABLE, StoredName


def stage_parameters(
    sizes: Mapping[StoredName, int], stage_sizes: list[int]
) -> Iterator[list[StoredName]]:
    """Each stage's parameters, in the order of its modules, which `sizes` is in too.

    The files do not say where the pipeline was cut, so a stage takes layers until it is full.
    """
    layers = [list(names) for _, names in groupby(sizes, key=lambda name: name.layer)]
    embedding = layers[0]
    is_tied = all(name.ours != "head.weight" for name in sizes)
    for stage, stage_size in enumerate(stage_sizes):
        held = list(embedding) if is_tied and 0 < stage == len(stage_sizes) - 1 else []
        while layers and sum(sizes[name] for name in held) < stage_size:
            has_table = any(name.name == RPE_TABLE for name in held)
            held += [name for name in layers.pop(0) if not (has_table and name.name == RPE_TABLE)]
        yield held


def in_groups(names: list[StoredName], count: int) -> list[list[StoredName]]:
    """The decayed parameters and then the others, or all in one group without weight decay."""
    if count == 1:
        return [names]
    return [[name for name in names if name.decays == decays] for decays in (True, False)]
