"""Our safetensors files against the library's, and the host copy that they are written from."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from megatron.backends import backend_of
from megatron.checkpoint.native import snapshot
from megatron.checkpoint.native.contents import write_shard
from megatron.checkpoint.native.format import block_key, shard_file, tensor_checksum
from megatron.checkpoint.native.snapshot import Snapshot, powers_of_two_in
from megatron.checkpoint.native.tensor_file import TensorFile
from megatron.checkpoint.state import OwnedBlock
from tests.support.checkpoints import assert_bit_equal

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool]
KINDS = st.tuples(st.lists(st.integers(0, 7), max_size=3), st.sampled_from(DTYPES))


@settings(max_examples=40)
@given(st.lists(KINDS, min_size=1, max_size=4), st.booleans())
def test_the_library_and_we_read_each_others_files(kinds, pins):
    """Pinning needs a GPU, so only its cutting into pieces is real here."""
    tensors = {
        f"t{number}": (9 * torch.rand(shape)).to(dtype).permute([*range(len(shape))][::-1])
        for number, (shape, dtype) in enumerate(kinds)
    }
    blocks = [OwnedBlock(name, v.shape, [0] * v.ndim, v) for name, v in tensors.items()]
    expected = {block_key(b.name, b.offsets): b.values.contiguous() for b in blocks}
    empty = torch.empty
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(snapshot, "_FEWEST_VALUES_IN_A_PIECE", 4)
        patch.setattr(torch, "empty", lambda *args, pin_memory, **rest: empty(*args, **rest))
        patch.setattr(backend_of("cpu"), "pins_memory", pins)
        memory = Snapshot(torch.device("cpu"))
        first, second = memory.take(blocks), memory.take(blocks)
    assert all(a.pieces is b.pieces for a, b in zip(first, second, strict=True))
    with tempfile.TemporaryDirectory() as folder:
        write_shard(Path(folder), 0, second)
        path = Path(folder, shard_file(0))
        assert_bit_equal(load_file(path), expected)
        assert TensorFile(path).metadata == {k: tensor_checksum(v) for k, v in expected.items()}
        save_file(expected, path)
        theirs = TensorFile(path)
        assert_bit_equal({name: theirs.read(name) for name in theirs.entries}, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpus_copy_waits_for_the_update_before_it():
    values = torch.zeros(2**20 + 3, device="cuda")
    blocks, memory = [OwnedBlock("t", values.shape, [0], values)], Snapshot(values.device)
    memory.reserve(blocks)
    torch.cuda._sleep(10**9)
    values.fill_(1)
    with ThreadPoolExecutor(1) as thread:
        [copy] = memory.start(blocks, thread).result()
    values.fill_(2)
    assert torch.equal(torch.cat(copy.pieces), torch.ones(len(values)))


@given(st.integers(1, 2**40))
def test_pinned_pieces_waste_next_to_nothing(count):
    lengths = powers_of_two_in(count)
    assert sum(lengths) == count
    assert sum(1 << (length - 1).bit_length() for length in lengths) - count < 2**15
