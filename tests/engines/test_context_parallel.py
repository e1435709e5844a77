"""Context parallelism and document masking, on real ranks, against one process."""

import gc
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from megatron.config import Config
from megatron.data import write_token_file
from megatron.errors import UserError
from megatron.model import Context
from megatron.model.context_parallel import held_places
from megatron.model.mixers.attention.masked import Queries, flex
from megatron.model.mixers.attention.masked.mask import Mask
from tests.support.harness import column, run_ranks, train
from tests.support.probes import (
    GPT2,
    LLAMA,
    PYTHIA,
    _first_step,
    assemble,
    assert_same_step,
    layout,
    start,
)

CPU = torch.device("cpu")
DOCUMENTS = {"document_masking": True}
RECOMPUTE = {"checkpoint_activations": True}
DROPOUT = GPT2 | {"hidden_dropout": 0.1}
GROUPED = LLAMA | {"num_attention_heads": 8, "num_kv_heads": 2}
SPARSE = {
    "pos_emb": "alibi",
    "attention_config": ["bigbird", "sparse_fixed", "global"],
    "sparsity_config": {"block": 2, "different_layout_per_head": True},
}
WINDOW = {"pos_emb": "rpe", "sliding_window_width": 5, "num_kv_heads": 2}
EXPERTS = LLAMA | {
    "moe_num_experts": 4,
    "moe_router_type": "topk",
    "moe_jitter_eps": 0.1,
    "moe_aux_loss_coeff": 0.1,
}
THREE_HEADS = {"hidden_size": 24, "num_attention_heads": 3, "pos_emb": "sinusoidal"}


@pytest.fixture
def packed(tiny, tmp_path):
    """Several documents in each sample."""
    generator = np.random.default_rng(0)
    documents = [generator.integers(1, 301, generator.integers(1, 20)).tolist() for _ in range(999)]
    write_token_file(str(tmp_path / "short"), documents, 301)
    return tiny | {"data_path": str(tmp_path / "short"), "max_position_embeddings": 32}


def with_context(context, *others, **more):
    keys = layout(*others, **more)
    return keys | {"num_gpus": keys["num_gpus"] * context, "context_parallel_size": context}


def _first_steps(cases):
    return [_first_step(values) for values in cases]


def first_steps(cases):
    """`first_step` for each case, on one set of ranks."""
    by_rank = run_ranks(cases[0].get("num_gpus", 1), _first_steps, cases)
    results = []
    for answers in zip(*by_rank, strict=True):
        assert len({answer[1:] for answer in answers}) == 1
        results.append((assemble([answer[0] for answer in answers]), *answers[0][1:]))
    return results


# The model's keys, and a layout.
CASES = {
    2: [
        (DROPOUT, with_context(2)),
        (DROPOUT | DOCUMENTS, with_context(2, zero=1, selective_recompute=True)),
        (GROUPED | DOCUMENTS, with_context(2, zero=2)),
        (PYTHIA | {"use_qk_layernorm": True}, with_context(2, zero=3, **RECOMPUTE)),
        (SPARSE | DOCUMENTS, with_context(2)),
        (EXPERTS | DOCUMENTS, with_context(2, expert_parallel_size=2)),
        (THREE_HEADS | {"seq_length": 30}, with_context(2)),
        (WINDOW | DOCUMENTS, layout(tensor=2, sequence=True)),
        (PYTHIA | DOCUMENTS, layout(pipe=2, **RECOMPUTE)),
    ],
    4: [
        (GROUPED, with_context(4, zero=1)),
        (WINDOW | DOCUMENTS, with_context(2, tensor=2)),
        (DROPOUT | DOCUMENTS, with_context(2, tensor=2, sequence=True, zero=2)),
        (LLAMA | DOCUMENTS, with_context(2, pipe=2, zero=3, **RECOMPUTE)),
        (SPARSE, with_context(2, data=2, zero=1, zero_shard_size=2)),
        # Two teams of two, and four teams of one.
        (WINDOW | DOCUMENTS | {"hidden_size": 24, "num_attention_heads": 6}, with_context(4)),
        (THREE_HEADS | SPARSE | DOCUMENTS, with_context(4, zero=3)),
    ],
    8: [
        (GROUPED | DOCUMENTS, with_context(8, zero=1)),
        (DROPOUT | DOCUMENTS, with_context(2, 1, 2, 2, zero=1, sequence=True, **RECOMPUTE)),
        (PYTHIA, with_context(2, data=2, pipe=2, pipeline_schedule="zero_bubble", num_layers=4)),
        (LLAMA | DOCUMENTS, with_context(4, tensor=2, sequence=True, zero=3)),
    ],
    16: [
        (GROUPED | {"num_kv_heads": 8} | DOCUMENTS, with_context(8, tensor=2, sequence=True)),
        (DROPOUT | DOCUMENTS, with_context(2, 2, 2, 2, zero=2, sequence=True)),
    ],
}
slow = pytest.mark.slow


def assert_equal_one_process(values, cases, **more):
    depths = [{"num_layers": keys.get("num_layers", values["num_layers"])} for _, keys in cases]
    expected = first_steps([values | case[0] | d for case, d in zip(cases, depths, strict=True)])
    actual = first_steps([values | model | keys | more for model, keys in cases])
    for case, ours, theirs in zip(cases, actual, expected, strict=True):
        print(case)
        assert_same_step(ours, theirs)


@pytest.mark.parametrize("ranks", [2, 4, pytest.param(8, marks=slow), pytest.param(16, marks=slow)])
def test_gradients_equal_one_process(packed, ranks):
    assert_equal_one_process(packed, CASES[ranks])


@slow
def test_compiled_gradients_equal_one_process(packed):
    keys = with_context(2, tensor=2, sequence=True, zero=1)
    assert_equal_one_process(packed, [(GROUPED | DOCUMENTS, keys)], compile=True)


def _graphs(values, compiled):
    engine, batches = start(values, steps=4)
    for block in engine.model.module.blocks if compiled else []:
        block.wrap_parts(partial(torch.compile, fullgraph=True, backend="aot_eager"))
    results, graphs = [], []
    for batch, length in zip(batches, [32, 32, 16, 24], strict=True):
        assert (batch.positions == 0).sum() > 2 * 8
        fields = ("tokens", "labels", "positions")
        cut = {name: getattr(batch, name)[..., :length].contiguous() for name in fields}
        engine.accumulate(replace(batch, **cut))
        results += map(float, engine.update()[:2])
        graphs.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    return results, graphs


def test_one_graph_serves_every_batch_and_a_second_every_length(packed):
    values = packed | GROUPED | DOCUMENTS
    [(expected, _)] = run_ranks(1, _graphs, values, False)
    (losses_and_norms, graphs), _ = run_ranks(2, _graphs, values | with_context(2), True)
    assert graphs == [1, 1, 2, 2]
    assert losses_and_norms == pytest.approx(expected, abs=1e-4)


@slow
def test_resumes_on_another_layout(packed, tmp_path):
    values = packed | DROPOUT | DOCUMENTS
    expected = train(values)
    values |= {"save": str(tmp_path / "save"), "log_dir": str(tmp_path / "moved")}
    train(values | with_context(2, zero=3, exit_interval=4), 2)
    train(values | {"exit_interval": 7})
    actual = train(values | with_context(4, zero=1), 4)
    for key in ("loss", "valid_loss", "tokens"):
        assert column(actual, key) == pytest.approx(column(expected, key), abs=1e-4)


class Recorder(TorchDispatchMode):
    """The multiplications in linear layers, and the values that attention sends to other ranks."""

    def __init__(self, rank):
        super().__init__()
        self.rank, self.products, self.sent = rank, 0, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.name() in ("aten::mm", "aten::addmm"):
            self.products += args[-2].numel() * args[-1].shape[1]
        if "all_to_all_single" in operator.name():
            self.sent += args[0][0].numel() * (sum(args[2]) - args[2][self.rank])
        return operator(*args, **kwargs or {})


def _share(values):
    engine, [batch] = start(values)
    model, axis = engine.model.module, engine.mesh.context
    context, calls, kept = batch.contexts(axis)[0], [], {}
    model.blocks[0].attention.ulysses_core.register_forward_hook(
        lambda _, inputs, mixed: calls.append((inputs[0].shape[1:3], inputs[1].shape[1:3], mixed))
    )

    tensors = (x for x in gc.get_objects() if type(x) in (torch.Tensor, torch.nn.Parameter))
    weights_and_gradients = {x.untyped_storage().data_ptr() for x in tensors}

    def keep(x):
        if x.untyped_storage().data_ptr() not in weights_and_gradients:
            kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
        return x

    with (
        Recorder(axis.rank) as recorder,
        torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x),
    ):
        model(context.tokens, context=Context(context.tokens, context_axis=axis))
    queries, keys, _ = calls[0]
    held = {"queries": tuple(queries), "keys": tuple(keys), "kept": sum(kept.values())}
    return held | {"products": recorder.products, "sent": recorder.sent}


def _shares(cases):
    return [_share(values) for values in cases]


def test_each_rank_holds_and_computes_only_its_share(packed):
    # One team of four, and two teams of two.
    cases = [
        packed | {"pos_emb": "rotary", "head_dim": 8, "num_attention_heads": n} for n in (4, 2)
    ]
    [wholes] = run_ranks(1, _shares, cases)
    for one, two in run_ranks(4, _shares, [values | with_context(4) for values in cases]):
        assert (one["queries"], one["keys"]) == ((1, 32), (1, 32))
        assert (two["queries"], two["keys"]) == ((1, 16), (1, 32))
        # In each of 3 layers, a head of 2 rows of 8 tokens: queries, keys, values and results.
        assert one["sent"] == 3 * (2 * 8 * 8) * (3 + 3 + 3 + 3)
        assert two["sent"] == 3 * (2 * 8 * 8) * (1 + 3 + 3 + 1)
        for part, whole in zip((one, two), wholes, strict=True):
            assert part["products"] * 4 == whole["products"] > 0
            assert part["kept"] < whole["kept"] / 3


def _dropout_masks_and_uncut_logits(values):
    engine, [batch] = start(values)
    model, seen = engine.model.module, []
    core = model.blocks[0].attention.ulysses_core
    core.register_forward_pre_hook(lambda _, inputs: tuple(map(torch.ones_like, inputs)))
    core.register_forward_hook(lambda *call: seen.append(tuple(call[2].flatten().tolist())))
    context = batch.contexts(engine.mesh.context)[0]
    model(context.tokens, context=context)
    engine, _ = start(values | {"pos_emb": "alibi"})
    engine.model.module.inference_mode()
    return seen[0], engine.model.forward(Context(batch.tokens[0, :, :7]))


def test_ranks_draw_their_own_attention_dropout_and_inference_stays_uncut(packed):
    values = packed | {"attention_dropout": 0.3}
    [(_, expected)] = run_ranks(1, _dropout_masks_and_uncut_logits, values)
    masks, logits = zip(
        *run_ranks(2, _dropout_masks_and_uncut_logits, values | with_context(2)), strict=True
    )
    assert masks[0] != masks[1]
    torch.testing.assert_close(list(logits), [expected] * 2)


@given(ranks=st.integers(1, 16), share=st.integers(1, 600))
def test_stripes_balance_causal_work(ranks, share):
    held = held_places(ranks * share, ranks)
    assert sorted(held.ravel()) == list(range(ranks * share))
    assert (np.diff(held) > 0).all()
    assert np.ptp(held.sum(1)) <= (ranks - 1) * (share % 2)


@pytest.mark.parametrize("lengths", [[32768], [20000, 12768], [3000, 9000, 500, 15000, 5268]])
def test_stripes_balance_the_tiles_of_documents(lengths):
    positions = np.concatenate([np.arange(length) for length in lengths])[None]

    def tiles(places):
        lists = flex.list_tiles(Mask(None, None, CPU), Queries(32768, CPU, places, positions)).lists
        return int(lists["kv_num_blocks"].sum() + lists["full_kv_num_blocks"].sum())

    shares = [tiles(tuple(places)) for places in held_places(32768, 8)]
    assert sum(shares) == tiles(None)
    assert max(shares) < 1.1 * sum(shares) / 8


@pytest.mark.parametrize(
    "keys",
    [with_context(3), with_context(16, tensor=4, sequence=True)],
)
def test_a_length_that_cannot_be_shared_is_refused(packed, keys):
    with pytest.raises(UserError, match=r"context_parallel_size .* must divide seq_length \(32\)"):
        Config.from_values(packed | keys)
