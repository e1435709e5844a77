"""A reader opens only the shard files that hold what it asks for."""

import itertools
import random
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.checkpoint.native import reader
from megatron.checkpoint.native.contents import encode_index, write_shard
from megatron.checkpoint.native.format import INDEX, FileRecord, shard_file
from megatron.checkpoint.native.snapshot import HostBlock
from megatron.checkpoint.state import OwnedBlock
from megatron.errors import UserError
from megatron.mpu.sharding import overlap, whole

ROWS, COLUMNS = 16, 4
MATRICES = {name: torch.rand(3 * ROWS, 2 * COLUMNS) for name in ("a", "a:exp_avg", "b")}
TENSORS = MATRICES | {"a:scalar": torch.tensor(7.0)}
TILES = [
    (slice(3 * row, 3 * row + 3), slice(2 * column, 2 * column + 2))
    for row, column in itertools.product(range(ROWS), range(COLUMNS))
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder and manifest of a job of 64 ranks, each with one tile of every matrix."""
    folder, shards, contents = tmp_path_factory.mktemp("step"), {}, {}
    for rank, tile in enumerate(TILES):
        offsets = [side.start for side in tile]
        blocks = [OwnedBlock(n, t.shape, offsets, t[tile].clone()) for n, t in MATRICES.items()]
        blocks += [OwnedBlock("a:scalar", (), [], TENSORS["a:scalar"])] * (rank == 5)
        written = write_shard(folder, rank, [HostBlock.like(b, [b.values]) for b in blocks])
        shards[shard_file(rank)], contents[rank] = written.record, written.contents
    (folder / INDEX).write_bytes(encode_index(contents))
    shapes = {name: tuple(tensor.shape) for name, tensor in TENSORS.items()}
    return folder, SimpleNamespace(shapes=shapes, shards=shards, files={})


def read_and_watch(saved, name, box):
    """The values, and the shard files that were opened for them."""
    opened, tensor_file = set(), reader.TensorFile
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reader, "TensorFile", lambda path: opened.add(path.name) or tensor_file(path))
        return reader.ShardedTensors(*saved).read(name, box), opened


def sides(length):
    ends = st.lists(st.integers(0, length), min_size=2, max_size=2, unique=True)
    return ends.map(lambda pair: slice(*sorted(pair)))


@settings(max_examples=25)
@given(name=st.sampled_from(list(MATRICES)), box=st.tuples(sides(3 * ROWS), sides(2 * COLUMNS)))
def test_only_the_files_that_overlap_are_opened(saved, name, box):
    values, opened = read_and_watch(saved, name, box)
    assert torch.equal(values, TENSORS[name][box])
    assert opened == {shard_file(rank) for rank, tile in enumerate(TILES) if overlap(tile, box)}


def test_a_scalar_is_found_in_its_one_file(saved):
    assert read_and_watch(saved, "a:scalar", ()) == (7, {shard_file(5)})


def test_a_damaged_index_that_no_manifest_lists_costs_no_value(saved):
    path, rng = saved[0] / INDEX, random.Random(0)
    content = path.read_bytes()
    places = [*rng.sample(range(300), 10), *rng.sample(range(len(content)), 5)]
    flipped = [content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in places]
    for version in [None, b"", content[:-3], *flipped, content]:
        path.unlink() if version is None else path.write_bytes(version)
        tensors = reader.ShardedTensors(*saved)
        for name in ("a:scalar", "b"):
            assert torch.equal(tensors.read(name, whole(TENSORS[name].shape)), TENSORS[name])


def test_the_ranks_share_the_look_at_every_file(saved, monkeypatch):
    folder, manifest = saved
    lost = manifest.shards | {shard_file(64): FileRecord(size=1, checksum="")}
    refusing = []
    for rank in range(8):
        for key, value in {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 8}.items():
            monkeypatch.setenv(key, str(value))
        try:
            listed = SimpleNamespace(shapes={}, shards=lost, files={})
            reader.ShardedTensors(folder, listed).read("a:scalar", ())
        except UserError as error:
            refusing.append((rank, shard_file(64) in str(error)))
    assert refusing == [(0, True)]
