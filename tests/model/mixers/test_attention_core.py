import functools
import gc
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from megatron.config import ModelConfig
from megatron.config.model.attention_types import SPARSE_TYPES
from megatron.model.mixers.attention.core import AttentionCore
from megatron.model.mixers.attention.masked import (
    MaskMetadataCache,
    Positions,
    Queries,
    flex,
    gathered,
    masks_without_documents,
)
from megatron.model.mixers.attention.score_mod import alibi_slopes, rpe_bucket
from megatron.model.mixers.attention.sparse_layout import SparsePattern
from megatron.model.utils import configure_sparse_attention

KINDS = ["global", *sorted(SPARSE_TYPES)]
HEADS, SEED, CPU = 6, 7, torch.device("cpu")
LOG2_SLOPES = [-2, -4, -6, -8, -1, -3]
PER_HEAD = {"different_layout_per_head": True, "num_random_blocks": 2}
TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def model(kind="global", pos_emb="none", window=None, sparsity=None, layers=1, **others):
    return ModelConfig(
        **{"max_position_embeddings": 300, "head_dim": 16, "num_kv_heads": 2} | others,
        num_layers=layers,
        hidden_size=8,
        num_attention_heads=HEADS,
        attention_config=[kind] * layers,
        pos_emb=pos_emb,
        sliding_window_width=window,
        sparsity_config=sparsity,
    )


@st.composite
def models(draw, kind):
    per_head = draw(st.booleans())
    sparsity = {
        "block": draw(st.sampled_from([3, 8, 16, 80])),
        "different_layout_per_head": per_head,
        "num_different_global_patterns": 1 + 3 * per_head,
        "num_random_blocks": draw(st.integers(0, 2)),
        "global_block_indices": draw(st.lists(st.integers(0, 12), max_size=2)),
    }
    return model(
        kind,
        draw(st.sampled_from(["none", "alibi", "rpe"])),
        draw(st.sampled_from([None, 1, 37, 64, 150])),
        sparsity,
        num_kv_heads=draw(st.sampled_from([1, 2, 6])),
    )


def core_of(config, layer=0, heads=range(HEADS)):
    with torch.device("meta"):
        core = AttentionCore(config, layer, SEED, heads)
    return core.to_empty(device="cpu")


def inputs(config, length, dtype=torch.float64, device="cpu"):
    """Query, key, value and, for rpe, the table."""
    generator = torch.Generator().manual_seed(length)
    counts = (HEADS, config.kv_heads, config.kv_heads)
    tensors = [
        torch.randn(2, length, count, config.head_width, generator=generator).transpose(1, 2)
        for count in counts
    ]
    if config.pos_emb == "rpe":
        tensors.append(torch.randn(config.rpe_num_buckets, HEADS, generator=generator) / 4)
    return [tensor.to(device, dtype) for tensor in tensors]


def call(core, query, key, value, table=None, positions=None):
    at = None if positions is None else Positions(positions, key.shape[2])
    return core(query, key, value, bias_table=table, positions=at)


def reference(config, query, key, value, table=None, layer=0, added=0):
    """The definition, over all pairs."""
    length, width = query.shape[2:]
    key, value = (x.repeat_interleave(HEADS // x.shape[1], 1) for x in (key, value))
    distance = torch.arange(length)[:, None] - torch.arange(length)
    scores = query @ key.mT / math.sqrt(width) + added
    if config.pos_emb == "alibi":
        scores = scores - 2.0 ** torch.tensor(LOG2_SLOPES)[:, None, None] * distance
    if config.pos_emb == "rpe":
        far = 16 + (16 * (distance.double().clamp(min=16) / 16).log() / math.log(8)).long()
        bucket = torch.where(distance < 16, distance, far).clamp(0, 31)
        scores = scores + math.sqrt(width) * table.T[:, bucket]
    seen = (distance >= 0) & (distance <= (config.sliding_window_width or length))
    kind, sparsity = config.attention_types[layer], config.sparsity_config
    if kind != "global":
        longest = config.max_position_embeddings
        layout = SparsePattern(kind, sparsity, longest, longest, SEED, layer, range(HEADS)).layout()
        block = torch.arange(length) // sparsity.block
        seen = seen & torch.from_numpy(layout)[:, block][:, :, block]
    return scores.masked_fill(~seen, -math.inf).softmax(-1) @ value


def with_gradients(function, tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    result = function(*leaves)
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    return [result.detach(), *torch.autograd.grad(result, leaves, weights.to(result))]


def assert_matches_reference(core, config, tensors, tolerance, layer=0):
    found = with_gradients(lambda *x: call(core, *x), tensors)
    exact = [tensor.cpu().double() for tensor in tensors]
    expected = with_gradients(lambda *x: reference(config, *x, layer=layer), exact)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == tensors[0].dtype
        assert (ours.cpu() - theirs).norm() <= tolerance * (theirs.norm() + 1e-2)


def test_alibi_slopes():
    assert [math.log2(slope) for slope in alibi_slopes(6)] == LOG2_SLOPES
    assert [math.log2(slope) for slope in alibi_slopes(8)] == [-1, -2, -3, -4, -5, -6, -7, -8]


def test_rpe_buckets():
    buckets = [rpe_bucket(distance, 32, 128) for distance in (15, 16, 20, 32, 64, 112, 113, 9999)]
    assert buckets == [15, 16, 17, 21, 26, 30, 31, 31]


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=12)
@given(data=st.data(), length=st.sampled_from([200, 131, 65, 64, 5, 1]))
def test_equals_the_definition_with_gradients(kind, data, length):
    config = data.draw(models(kind))
    assert_matches_reference(core_of(config), config, inputs(config, length), 1e-10)


def test_small_chunks_give_the_same(monkeypatch):
    monkeypatch.setattr(gathered, "_CPU_SCORES_PER_CHUNK", 1)
    config = model("bigbird", "rpe", 100, PER_HEAD)
    assert_matches_reference(core_of(config), config, inputs(config, 300), 1e-10)


def test_wide_bands_in_larger_tiles():
    config = model(pos_emb="alibi", window=260, max_position_embeddings=600, head_dim=4)
    assert_matches_reference(core_of(config), config, inputs(config, 530), 1e-10)


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("pos_emb", ["none", "alibi", "rpe"])
def test_every_dtype(dtype, pos_emb):
    config = model("bslongformer", pos_emb, sparsity={"global_block_indices": [5]})
    core = core_of(config).to(dtype)
    assert_matches_reference(core, config, inputs(config, 150, dtype), TOLERANCES[dtype])


def test_alibi_tells_distant_keys_apart_in_bf16():
    config = model(pos_emb="alibi", max_position_embeddings=1001)
    query, key, value = (torch.zeros_like(x) for x in inputs(config, 1001, torch.bfloat16))
    # In head 0 the first two keys' scores make up for their distance of about 1,000.
    query[..., 0], key[:, :, :2, 0], value[:, :, 1] = 4, 272, 1
    last = call(core_of(config), query, key, value)[0, 0, -1, 0]
    assert last.item() == pytest.approx(1 / (1 + math.exp(-1 / 4)), abs=4e-3)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=5)
@given(data=st.data())
def test_cached_decoding_equals_a_full_pass(kind, data):
    config = data.draw(models(kind))
    query, *others = inputs(config, 140)
    positions = torch.tensor([[137, 138, 139], [0, 63, 64]])
    index = positions[:, None, :, None].expand(-1, HEADS, -1, config.head_width)
    core = core_of(config)
    decoded = call(core, query.gather(2, index), *others, positions=positions)
    torch.testing.assert_close(decoded, call(core, query, *others).gather(2, index))


@pytest.mark.parametrize(("kind", "pos_emb"), [("bigbird", "alibi"), ("sparse_fixed", "rpe")])
def test_heads_split_over_ranks_give_the_same(kind, pos_emb):
    config = model(kind, pos_emb, sparsity=PER_HEAD | {"num_different_global_patterns": 4})
    tensors = inputs(config, 200)
    parts = [
        call(core_of(config, heads=heads), *(tensor.chunk(2, 1)[rank] for tensor in tensors))
        for rank, heads in enumerate([range(3), range(3, 6)])
    ]
    torch.testing.assert_close(torch.cat(parts, 1), call(core_of(config), *tensors))


@pytest.mark.parametrize("kind", ["global", "bigbird"])
def test_dropout_drops_probabilities_and_backward_uses_the_same_mask(kind):
    config = model(kind, attention_dropout=0.25, head_dim=100, num_kv_heads=HEADS)
    query, key, _ = inputs(config, 100)
    value = torch.eye(100).double().repeat(2, HEADS, 1, 1).requires_grad_()
    core, probabilities = core_of(config), reference(config, query, key, value)
    torch.manual_seed(0)
    dropped = call(core, query, key, value)
    kept = dropped > 0
    assert kept.sum() / (probabilities > 0).sum() == pytest.approx(0.75, abs=0.01)
    torch.testing.assert_close(dropped, probabilities * kept / 0.75)
    assert not torch.equal(dropped, call(core, query, key, value))
    state = torch.get_rng_state()
    dropped.backward(query)
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(value.grad, dropped.mT @ query)
    torch.testing.assert_close(call(core.eval(), query, key, value), probabilities)


def test_works_under_checkpointing_and_after_inference():
    config = model("local", "rpe", sparsity={"block": 5})
    core, tensors = core_of(config), inputs(config, 70)
    with torch.inference_mode():
        call(core, *tensors)

    def recomputed(*args, **kwargs):
        return checkpoint(core, *args, use_reentrant=False, **kwargs)

    assert_matches_reference(recomputed, config, tensors, 1e-10)


def sdpa_calls(monkeypatch, config, length):
    calls = []

    def record(query, key, value, mask, dropout, is_causal, scale, enable_gqa):
        calls.append((query.shape[:3].numel() * key.shape[2], is_causal))
        return query

    monkeypatch.setattr(F, "scaled_dot_product_attention", record)
    call(core_of(config), *inputs(config, length, torch.float32))
    return calls


def test_plain_attention_is_one_causal_call(monkeypatch):
    assert sdpa_calls(monkeypatch, model(), 100) == [(2 * HEADS * 100 * 100, True)]


@pytest.mark.parametrize(
    ("kind", "window", "most"),
    [("global", 128, 192), ("local", None, 96), ("bslongformer", None, 170)],
)
def test_hidden_blocks_are_skipped(monkeypatch, kind, window, most):
    sparsity = {"global_block_indices": [0, 120]}
    config = model(kind, window=window, sparsity=sparsity, max_position_embeddings=2048)
    scores = sum(count for count, _ in sdpa_calls(monkeypatch, config, 2048))
    assert scores / (2 * HEADS * 2048) <= most


def test_configure_sparse_attention():
    config = model("bigbird", sparsity=PER_HEAD)
    neox_args = SimpleNamespace(sparsity_config=PER_HEAD, seq_length=300, seed=SEED)
    query, key, value = inputs(config, 100)
    rpe, attn_mask = torch.randn(2, 1, 1, 100, 100, dtype=torch.float64)
    whole = configure_sparse_attention(neox_args, "bigbird", HEADS, None)
    torch.testing.assert_close(
        whole(query, key, value, rpe=rpe, attn_mask=attn_mask),
        reference(config, query, key, value, added=rpe + attn_mask),
    )
    second_rank = SimpleNamespace(get_model_parallel_rank=lambda: 1)
    half = configure_sparse_attention(neox_args, "bigbird", 3, second_rank)(
        query.requires_grad_()[:, 3:], key[:, 1:], value[:, 1:]
    )
    torch.testing.assert_close(half, reference(config, query, key, value)[:, 3:])
    gc.collect()
    half.sum().backward()  # The module is gone, but its mask must not be.
    with pytest.raises(ValueError, match="dense"):
        configure_sparse_attention(neox_args, "dense", HEADS, None)


def compiled_layers(config, backend, device=CPU):
    """A compiled function for each layer, called as `Block.forward` calls its own."""
    torch.compiler.reset()

    def layer_of(core):
        compiled = torch.compile(core.forward, fullgraph=True, backend=backend)

        def run(query, *args, **kwargs):
            metadata = core.prepare(MaskMetadataCache(Queries(query.shape[2], device)))
            return compiled(query, *args, metadata=metadata, **kwargs)

        return run

    return [layer_of(core_of(config, layer)) for layer in range(config.num_layers)]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_layers_and_lengths_share_compilations(backend):
    config = model("bigbird", "rpe", 150, PER_HEAD, layers=3)
    counter = CompileCounterWithBackend(backend)
    layers = compiled_layers(config, counter)
    for length in (200, 70, 33):
        tensors = inputs(config, length, torch.float32)
        for index, layer in enumerate(layers):
            assert_matches_reference(layer, config, tensors, 1e-5, index)
    assert counter.frame_count == 2  # The first length, and then any length.


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_repeats_bit_for_bit_on_two_threads(compiled):
    config = model("bigbird", "rpe", sparsity=PER_HEAD, attention_dropout=0.1)
    core = compiled_layers(config, "inductor")[0] if compiled else core_of(config)
    tensors, threads, runs = inputs(config, 300, torch.float32), torch.get_num_threads(), []
    torch.set_num_threads(2)
    try:
        for _ in range(3):
            torch.manual_seed(0)
            runs.append(with_gradients(lambda *x: call(core, *x), tensors))
    finally:
        torch.set_num_threads(threads)
    torch.testing.assert_close(runs[1:], runs[:-1], rtol=0, atol=0)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=8)
@given(data=st.data(), length=st.sampled_from([700, 512, 129, 40]))
def test_flex_tiles_cover_the_mask(kind, data, length):
    changes = {"max_position_embeddings": 700}
    changes["sliding_window_width"] = data.draw(st.sampled_from([None, 1, 128, 254, 255]))
    core = core_of(data.draw(models(kind)).model_copy(update=changes))
    queries = core.prepare(MaskMetadataCache(Queries(length, CPU))).queries
    mask, positions = core.masked.mask, torch.arange(length)
    lists, order = flex.list_tiles(mask, queries)
    columns = positions if order is None else order
    allowed = mask.allows(torch.arange(mask.heads)[:, None, None], positions[:, None], columns)
    padded = F.pad(allowed.expand(mask.heads, -1, -1), (0, -length % 128) * 2)
    pairs = padded.unflatten(2, (-1, 128)).unflatten(1, (-1, 128)).sum((2, 4))[None]

    def listed(name):
        indices = lists[f"{name}_indices"].long()
        used = torch.arange(indices.shape[-1]) < lists[f"{name}_num_blocks"][..., None]
        return torch.zeros_like(used).scatter(-1, indices, used)

    assert torch.equal(listed("full_kv"), pairs == 128 * 128)
    assert (listed("kv") ^ listed("full_kv"))[pairs > 0].all()
    if mask.layout is None or mask.window is None:
        assert not listed("kv")[pairs == 0].any()
    assert torch.equal(listed("q"), listed("kv").mT)
    assert torch.equal(listed("full_q"), listed("full_kv").mT)


def test_flex_skips_most_tiles_of_sparse_fixed(flex_on_the_cpu):
    core = core_of(model("sparse_fixed", max_position_embeddings=8192))
    lists = core.prepare(MaskMetadataCache(Queries(8192, CPU))).flex_tiles.lists
    computed = lists["kv_num_blocks"].sum() + lists["full_kv_num_blocks"].sum()
    assert computed / (64 * 65 / 2) < 0.32


FLEX_CASES = [
    model("sparse_fixed", "alibi", layers=2),
    model("bigbird", "rpe", None, PER_HEAD, layers=2),
    model("global", "alibi", 270, layers=2),
    model("local", "none", 20, {"block": 24}, layers=2, num_kv_heads=HEADS),
]


@pytest.fixture
def flex_on_the_cpu(monkeypatch):
    monkeypatch.setattr(flex, "runs_on", lambda device: True)
    monkeypatch.delattr(gathered, "attend")
    torch.compiler.reset()
    # Metadata is cached, with or without FlexAttention's tiles.
    masks_without_documents.cache_clear()
    yield
    masks_without_documents.cache_clear()


@pytest.mark.parametrize("config", FLEX_CASES)
def test_flex_traces_once_for_all_layers(flex_on_the_cpu, monkeypatch, config):
    # PyTorch's unfused FlexAttention does have a CPU backward, behind this check.
    monkeypatch.setattr("torch.nn.attention.flex_attention._validate_device", lambda *_: None)
    counter, tensors = CompileCounterWithBackend("eager"), inputs(config, 140, torch.float32)
    for index, layer in enumerate(compiled_layers(config, counter)):
        assert_matches_reference(layer, config, tensors, 1e-5, index)
    assert counter.frame_count == 1


@torch.no_grad()
def test_flex_is_compiled_even_where_the_blocks_are_not(flex_on_the_cpu, monkeypatch):
    counter, config = CompileCounterWithBackend("eager"), FLEX_CASES[2]
    monkeypatch.setattr(flex, "_compiled", lambda: torch.compile(flex._attend, backend=counter))
    tensors = inputs(config, 40, torch.float32)
    block = torch.compile(functools.partial(call, core_of(config)), backend="eager")
    with torch.compiler.set_stance("force_eager"):  # as for `eval_tasks`
        found = block(*tensors)
    assert counter.frame_count == 1
    torch.testing.assert_close(found, reference(config, *tensors), atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_the_scale_reaches_flex_and_cached_decoding(flex_on_the_cpu, monkeypatch):
    monkeypatch.setattr(flex, "_compiled", lambda: torch.compile(flex._attend, backend="eager"))
    config = FLEX_CASES[2]
    core, (query, *others) = core_of(config), inputs(config, 40, torch.float32)
    core.scale = 3 / config.head_width**0.5
    expected = reference(config, 3 * query, *others)
    for positions in (None, torch.arange(40)[None]):
        found = call(core, query, *others, positions=positions)
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("config", FLEX_CASES)
def test_flex_kernel_forward(flex_on_the_cpu, config):
    tensors = inputs(config, 300, torch.float32)
    expected = reference(config, *(tensor.double() for tensor in tensors))
    torch.testing.assert_close(call(core_of(config), *tensors), expected.float())


@needs_gpu
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("config", [*FLEX_CASES, model("bigbird", "alibi", head_dim=8)])
def test_on_a_gpu(config, dtype, compiled):
    device = torch.device("cuda", torch.cuda.current_device())
    torch.compiler.reset()
    core = compiled_layers(config, "inductor", device)[0] if compiled else core_of(config)
    for length in (300, 256, 50):
        tensors = inputs(config, length, dtype, device)
        assert_matches_reference(core, config, tensors, max(TOLERANCES[dtype], 1e-4))


@needs_gpu
def test_dropout_on_a_gpu_is_replayed_without_a_host_sync():
    config = model("bigbird", attention_dropout=0.25, head_dim=128, num_kv_heads=HEADS)
    query, key, _ = inputs(config, 128, torch.float32, "cuda")
    value = torch.eye(128, device="cuda").repeat(2, HEADS, 1, 1).requires_grad_()
    core = core_of(config)
    call(core, query, key, value)
    torch.cuda.set_sync_debug_mode("error")
    try:
        dropped = call(core, query, key, value)
        dropped.backward(query)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(value.grad, dropped.mT @ query, rtol=1e-4, atol=1e-4)
