"""Attention and positions that restart at each document. The reference is each document alone."""

import functools
import gc
import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend

from megatron.model import Context
from megatron.model.context_parallel import held_places
from megatron.model.mixers.attention.masked import (
    MaskMetadataCache,
    Queries,
    by_document,
    flex,
)
from megatron.model.mixers.attention.masked.mask import _by_handle
from tests.model.mixers.test_attention_core import (  # noqa: F401
    CPU,
    FLEX_CASES,
    HEADS,
    KINDS,
    TOLERANCES,
    core_of,
    flex_on_the_cpu,
    inputs,
    model,
    models,
    needs_gpu,
    reference,
    with_gradients,
)
from tests.model.mixers.test_attention_in_model import TOKENS, build

LENGTH = 288
ROWS = [[1, 150, 2, 3, 132], [LENGTH]]


def positions_of(rows):
    """`rows` holds the lengths of each row's documents."""
    return np.array([np.concatenate([np.arange(length) for length in row]) for row in rows])


def documents_in(rows):
    for row, lengths in enumerate(rows):
        for span in itertools.pairwise([0, *itertools.accumulate(lengths)]):
            yield row, slice(*span)


def two_rows(length):
    cuts = st.sets(st.integers(1, length - 1) | st.sampled_from([1, 2, 64, 128, 256]), max_size=5)
    row = cuts.map(lambda chosen: np.diff([0, *sorted(chosen), length]).tolist())
    return st.tuples(row, row)


def query_places(length):
    """All, or those of one context rank."""
    shares = [tuple(share) for ranks in (2, 4) for share in held_places(length, ranks).tolist()]
    return st.none() | st.sampled_from(shares)


def each_alone(config, rows, query, key, value, table=None):
    parts = [
        reference(config, *(x[None, row, :, span] for x in (query, key, value)), table)
        for row, span in documents_in(rows)
    ]
    return torch.cat(parts, 2)[0].unflatten(1, (len(rows), -1)).transpose(0, 1)


def assert_matches_each_alone(config, rows, places=None, tolerance=1e-10, run=None, **options):
    length = sum(rows[0])
    core, tensors = core_of(config), inputs(config, length, **options)
    own = slice(None) if places is None else list(places)
    several = any(len(row) > 1 for row in rows)
    queries = Queries(length, tensors[0].device, places, positions_of(rows) if several else None)
    attend = functools.partial(
        run or type(core).forward, core, metadata=core.prepare(MaskMetadataCache(queries))
    )

    def together(query, key, value, table=None):
        return attend(query[:, :, own], key, value, bias_table=table)

    found = with_gradients(together, tensors)
    exact = [tensor.cpu().double() for tensor in tensors]
    expected = with_gradients(lambda *x: each_alone(config, rows, *x)[:, :, own], exact)
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.cpu() - theirs).norm() <= tolerance * (theirs.norm() + 1e-2)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=8)
@given(data=st.data(), rows=two_rows(LENGTH), places=query_places(LENGTH))
def test_every_mask_and_bias_restarts(kind, data, rows, places):
    assert_matches_each_alone(data.draw(models(kind)), rows, places)


@settings(max_examples=15)
@given(rows=two_rows(LENGTH), kv_heads=st.sampled_from([1, 2, HEADS]))
def test_plain_attention_restarts(rows, kv_heads):
    assert_matches_each_alone(model(num_kv_heads=kv_heads), rows)


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_every_dtype(dtype):
    assert_matches_each_alone(model(), ROWS, tolerance=TOLERANCES[dtype], dtype=dtype)


def assert_scale_is_that_of_the_queries(config, rows, dtype=torch.float64):
    core, tensors = core_of(config), inputs(config, LENGTH, dtype)
    queries = Queries(LENGTH, CPU, positions=rows and positions_of(rows))
    attend = functools.partial(core, metadata=core.prepare(MaskMetadataCache(queries)))
    expected = with_gradients(lambda query, *others: attend(3 * query, *others), tensors)
    core.scale = 3 / config.head_width**0.5
    torch.testing.assert_close(with_gradients(attend, tensors), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("config", "rows"),
    [(model(), None), (model(), ROWS), (model("local", "alibi"), None)],
    ids=["causal", "by_document", "gathered"],
)
def test_the_scale_reaches_each_kernel(config, rows):
    assert_scale_is_that_of_the_queries(config, rows)


def test_dropout_stays_inside_documents_and_is_replayed():
    config = model(attention_dropout=0.25, head_dim=100, num_kv_heads=HEADS)
    rows, core = [[70, 30], [1, 99]], core_of(config)
    query, key, _ = inputs(config, 100)
    value = torch.eye(100).double().repeat(2, HEADS, 1, 1).requires_grad_()
    probabilities = each_alone(config, rows, query, key, value)
    masks = MaskMetadataCache(Queries(100, CPU, positions=positions_of(rows)))
    torch.manual_seed(0)
    dropped = core(query, key, value, metadata=core.prepare(masks))
    kept = dropped > 0
    assert kept.sum() / (probabilities > 0).sum() == pytest.approx(0.75, abs=0.01)
    torch.testing.assert_close(dropped, probabilities * kept / 0.75)
    del masks  # The backward pass must keep what it needs.
    dropped.backward(query)
    torch.testing.assert_close(value.grad, dropped.mT @ query)


def test_the_cpu_computes_each_document_alone_and_short_ones_together(monkeypatch):
    lengths, fused = [], by_document._fused

    def record(query, *args, **kwargs):
        lengths.append(query.shape[2])
        return fused(query, *args, **kwargs)

    monkeypatch.setattr(by_document, "_fused", record)
    assert_matches_each_alone(model(), [[200, 88], [1] * 88 + [200]])
    assert lengths == [200, 88, 64, 24, 200]


def test_the_cpu_keeps_no_more_than_plain_attention():
    config = model()
    core, tensors = core_of(config), [x.requires_grad_() for x in inputs(config, LENGTH)]

    def kept_floats(positions):
        kept, metadata = (
            [],
            core.prepare(MaskMetadataCache(Queries(LENGTH, CPU, positions=positions))),
        )
        with torch.autograd.graph.saved_tensors_hooks(kept.append, id):
            core(*tensors, metadata=metadata)
        return sum(x.numel() for x in kept if x.is_floating_point())

    assert kept_floats(positions_of(ROWS)) == kept_floats(None) > 0


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=8)
@given(data=st.data(), length=st.sampled_from([1024, 700]))
def test_flex_tiles_cover_the_mask(kind, data, length):
    changes = {"max_position_embeddings": length, "pos_emb": "none"}
    config = data.draw(models(kind)).model_copy(update=changes)
    rows, places = data.draw(two_rows(length)), data.draw(query_places(length))
    core, queries = core_of(config), Queries(length, CPU, places, positions_of(rows))
    core.prepare(MaskMetadataCache(queries))
    mask, count = core.masked.mask, torch.arange
    allowed = torch.zeros(2, mask.heads, length, length, dtype=torch.bool)
    for row, span in documents_in(rows):
        alone = count(span.stop - span.start)
        heads = count(mask.heads)[:, None, None]
        allowed[row, :, span, span] = mask.allows(heads, alone[:, None], alone)
    allowed = allowed[:, :, queries.host_places]
    padded = F.pad(allowed, (0, -length % 128, 0, -allowed.shape[2] % 128))
    pairs = padded.unflatten(3, (-1, 128)).unflatten(2, (-1, 128)).sum((3, 5))
    lists = flex.list_tiles(mask, queries).lists

    def listed(name):
        indices = lists[f"{name}_indices"].long()
        used = count(indices.shape[-1]) < lists[f"{name}_num_blocks"][..., None]
        return torch.zeros_like(used).scatter(-1, indices, used)

    assert (pairs[listed("full_kv")] == 128 * 128).all()
    assert (listed("kv") ^ listed("full_kv"))[pairs > 0].all()
    if mask.layout is None and (places is None or length == 1024):
        assert torch.equal(listed("full_kv"), pairs == 128 * 128)
        assert not listed("kv")[pairs == 0].any()
    assert torch.equal(listed("q"), listed("kv").mT)
    assert torch.equal(listed("full_q"), listed("full_kv").mT)


SHARE = tuple(held_places(LENGTH, 2)[1].tolist())
FLEX = [(model(), None), (model(), SHARE), *zip(FLEX_CASES, [None, SHARE] * 2, strict=True)]


def compiled_core(backend):
    torch.compiler.reset()
    return torch.compile(
        lambda core, *x, **named: core(*x, **named), fullgraph=True, backend=backend
    )


@pytest.mark.parametrize(("config", "places"), FLEX)
def test_flex_traces_once_for_all_documents(flex_on_the_cpu, monkeypatch, config, places):  # noqa: F811
    # PyTorch's unfused FlexAttention does have a CPU backward, behind this check.
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    counter = CompileCounterWithBackend("eager")
    run = compiled_core(counter)
    for rows in (ROWS, [[128, 160], [287, 1]]):
        assert_matches_each_alone(config, rows, places, 1e-5, run, dtype=torch.float32)
    assert counter.frame_count == 1


@pytest.mark.slow
@pytest.mark.parametrize(("config", "places"), [FLEX[0], FLEX[3]])
@torch.no_grad()
def test_flex_kernel_forward(flex_on_the_cpu, config, places):  # noqa: F811
    core, own = core_of(config), list(places or range(LENGTH))
    query, key, value, *table = tensors = inputs(config, LENGTH, torch.float32)
    metadata = core.prepare(MaskMetadataCache(Queries(LENGTH, CPU, places, positions_of(ROWS))))
    found = core(
        query[:, :, own], key, value, metadata=metadata, bias_table=table[0] if table else None
    )
    expected = each_alone(config, ROWS, *(tensor.double() for tensor in tensors))
    torch.testing.assert_close(found, expected[:, :, own].float())


@needs_gpu
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("config", "places"), [*FLEX, (model(head_dim=8), SHARE)])
def test_on_a_gpu(config, places, dtype):
    run, tolerance = compiled_core("inductor"), max(TOLERANCES[dtype], 1e-4)
    assert_matches_each_alone(config, ROWS, places, tolerance, run, dtype=dtype, device="cuda")


@needs_gpu
@pytest.mark.parametrize("dropout", [0, 0.1])
def test_new_documents_need_no_host_sync_on_a_gpu(dropout):
    transformer = build("rotary", attention_dropout=dropout, head_dim=16).cuda()
    tokens = TOKENS.cuda()
    loss_of(transformer, PACKED, tokens).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        loss = loss_of(transformer, [[20, 20], [3, 37]], tokens)
        loss.backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


PACKED = [[1, 13, 26], [33, 7]]
ALL_GLOBAL = {"attention_config": None, "num_layers": 2}


def loss_of(transformer, rows, tokens=TOKENS):
    documents = torch.from_numpy(positions_of(rows))
    return transformer(tokens, context=Context(tokens, documents=documents)).square().sum()


def gradients(transformer, loss):
    return torch.autograd.grad(loss, list(transformer.parameters()))


@pytest.mark.parametrize("window", [None, 9])
@pytest.mark.parametrize("pos_emb", ["learned", "sinusoidal", "rotary", "alibi", "rpe", "none"])
def test_a_model_sees_each_document_alone(pos_emb, window):
    keys = {"sliding_window_width": window, "checkpoint_activations": True, "num_layers": 2}
    transformer = build(pos_emb, **keys).double()
    alone = sum(
        transformer(TOKENS[None, row, span]).square().sum() for row, span in documents_in(PACKED)
    )
    together = loss_of(transformer, PACKED)
    torch.testing.assert_close(together, alone)
    torch.testing.assert_close(gradients(transformer, together), gradients(transformer, alone))


@pytest.mark.parametrize("keys", [ALL_GLOBAL, {"num_layers": 4, "pos_emb": "alibi"}])
def test_micro_batches_in_flight_share_a_compilation_and_keep_their_own_documents(keys):
    def all_gradients(transformer):
        batches = (PACKED, [[40], [40]], [[2] * 20, [39, 1]])
        return gradients(transformer, sum(loss_of(transformer, rows) for rows in batches))

    keys = {"pos_emb": "rotary"} | keys
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    transformer = build(**keys, checkpoint_activations=True).double()
    for block in transformer.blocks:
        block.wrap_parts(functools.partial(torch.compile, fullgraph=True, backend=counter))
    torch.testing.assert_close(all_gradients(transformer), all_gradients(build(**keys).double()))
    assert counter.frame_count == 1


def test_a_mask_is_planned_once_and_freed_with_its_micro_batch():
    transformer = build("alibi", attention_config=None, checkpoint_activations=True)
    gc.collect()
    gc.disable()
    try:
        before = len(_by_handle)
        loss = loss_of(transformer, PACKED)
        assert len(_by_handle) == before + 1
        loss.backward()
        del loss
        assert len(_by_handle) == before
    finally:
        gc.enable()
