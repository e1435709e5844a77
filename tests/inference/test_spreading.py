"""A model over several devices. The CPU stands in for them, with `inference_memory_gib`."""

from itertools import combinations, pairwise
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close

from megatron.api import load
from megatron.backends import backend_of
from megatron.config import Config
from megatron.errors import UserError
from megatron.inference.generation import generate_samples
from megatron.inference.loading import StoredModel
from megatron.inference.spreading import (
    GIB,
    WeightBytes,
    balanced_map,
    choose_map,
    spread_over_devices,
)
from megatron.model import Context
from tests.inference.helpers import SHAPE, phrase, settings
from tests.support.harness import run_ranks, train

TEXTS = [phrase(0, 2), "a"]
KIB = 2**10 / GIB
sizes = st.integers(1, 20)


@given(st.lists(sizes, min_size=4, max_size=7), st.lists(sizes, min_size=1, max_size=4), st.data())
def test_no_cut_leaves_the_fullest_device_emptier(blocks, free, data):
    embedding, head, tied = (data.draw(sizes) for _ in range(3))

    def peak_share(edges):
        held = [sum(blocks[start:stop]) for start, stop in pairwise(edges)]
        held[0] += embedding
        held[-1] += head + tied * (len(free) > 1)
        return max(size / room for size, room in zip(held, free, strict=True))

    cuts = combinations(range(1, len(blocks)), len(free) - 1)
    found = balanced_map(WeightBytes(embedding, blocks, head, tied), free)
    assert found.peak_share == min(peak_share([0, *cut, len(blocks)]) for cut in cuts)
    assert found.peak_share == peak_share([sum(found.blocks[:n]) for n in range(len(free) + 1)])


def test_the_fewest_devices_with_room_to_spare_are_taken():
    weights = WeightBytes(10, [10] * 8, 10)
    assert choose_map(weights, [[125], [125, 125]]).blocks == (8,)
    assert choose_map(weights, [[110], [110, 50], [110, 50, 50]]).blocks == (6, 2)
    assert choose_map(weights, [[110], [110, 0]]).blocks == (8,)
    with pytest.raises(UserError, match="do not fit"):
        choose_map(weights, [[45], [45, 45]])


@pytest.fixture(scope="module")
def deep(corpus, tmp_path_factory):
    """Five blocks of 50 KiB, and a tied embedding of 48 KiB. All share a table of biases."""
    folder = tmp_path_factory.mktemp("deep")
    values = corpus | SHAPE | {"num_layers": 5, "pos_emb": "rpe", "init_method_std": 0.3}
    values |= {"train_micro_batch_size_per_gpu": 1, "train_iters": 1, "eval_iters": 0}
    values |= {"optimizer": {"type": "Adam", "params": {"lr": 1e-2}}, "compile": False}
    train(values | {"save": str(folder / "save"), "log_dir": str(folder / "logs")})
    return str(folder / "save")


def test_the_api_gives_the_same_results_on_several_devices(deep):
    whole = load(deep, device="cpu")
    spread = load(deep, device="cpu", inference_memory_gib=[130 * KIB, 0, 200 * KIB, 190 * KIB])
    stages = [layer.stage for layer in spread._model.model.module.sequential]
    assert [len(stage.blocks) for stage in stages] == [2, 2, 1]
    assert spread.generate(TEXTS, maximum_tokens=9) == whole.generate(TEXTS, maximum_tokens=9)
    assert_close(spread.embed(TEXTS), whole.embed(TEXTS))
    assert spread.score(TEXTS) == whole.score(TEXTS)


def _generate(values):
    model = StoredModel.find(settings(values)).load()
    return len(model.model.module.blocks), [s["text"] for s in generate_samples(model, TEXTS)]


def test_every_replica_of_a_job_is_cut_for_its_poorest_ranks(deep):
    values = {"load": deep, "device": "cpu", "maximum_tokens": 9}
    values |= {"inference_memory_gib": [size * KIB for size in (900, 320, 130, 900)]}
    blocks, texts = zip(*run_ranks(4, _generate, values), strict=True)
    assert blocks == (4, 4, 1, 1)
    assert list(texts) == [load(deep, device="cpu").generate(TEXTS, maximum_tokens=9)] * 4


def _replace_parameters(module, convert, recurse=True):
    """For `Module._apply`, which would swap them, as fake tensors do not allow."""
    for layer in module.modules():
        for name, weight in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, torch.nn.Parameter(convert(weight.detach())))
    return module


def _trace(configs):
    """Fake tensors have no values, but refuse to compute with those of another device."""
    cuda, current = backend_of("cuda"), []
    guard = mock.MagicMock(side_effect=lambda index: current.append(index) or mock.MagicMock())
    free = {0: 120 << 10, 1: 1, 2: 130 << 10}
    for patch in [
        mock.patch.multiple(
            cuda, pins_memory=False, check_usable=mock.DEFAULT, device_count=lambda: 3,
            can_compile=lambda: False,
        ),
        mock.patch.multiple(
            torch.cuda, current_device=lambda: 0, memory_reserved=lambda _: 0,
            memory_allocated=lambda _: 0, mem_get_info=lambda device: (free[device.index], GIB),
        ),
        mock.patch.object(torch.nn.Module, "_apply", _replace_parameters),
        mock.patch("torch.accelerator.device_index", guard),
    ]:  # fmt: skip
        patch.start()
    for values in configs:
        with FakeTensorMode(allow_non_fake_inputs=True):
            model = spread_over_devices(Config.from_values(SHAPE | values), 304)
            model.module.inference_mode()
            tokens = torch.zeros(2, 4, dtype=torch.long, device=model.device)
            first = model.forward(Context(tokens, select=tokens.new_zeros(2)))
            newest = tokens.new_zeros(2, 1)
            assert model.forward(Context(newest, positions=newest)).device == first.device
            assert first.device == model.device
            assert {shard.values.device.index for shard in model.shards} == {0, 2}
    return current


@pytest.mark.skipif(not torch.version.cuda, reason="fake CUDA tensors need a CUDA build of PyTorch")
def test_each_stage_computes_on_its_own_gpu():
    configs = [{"device": "cuda", "pos_emb": kind} for kind in ("rotary", "learned")]
    assert run_ranks(1, _trace, configs) == [[2, 0] * 4]
