import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.inference import decoding
from megatron.inference.decoding import Prompt, Sampling, continue_prompts
from megatron.inference.generation import generate_samples
from megatron.model import Context
from tests.inference.helpers import random_model, without_timing

SPARSITY = {
    "block": 4,
    "num_local_blocks": 2,
    "local_window_blocks": [2],
    "num_sliding_window_blocks": 3,
    "num_random_blocks": 1,
}
VARIANTS = [
    *({"pos_emb": kind} for kind in ["learned", "rotary", "sinusoidal", "alibi", "rpe", "none"]),
    {"pos_emb": "rotary", "sliding_window_width": 5},
    {"pos_emb": "alibi", "sliding_window_width": 5, "num_kv_heads": 1},
    {"pos_emb": "rpe", "sliding_window_width": 1},
    {"pos_emb": "rotary", "rotary_pct": 0.5, "num_kv_heads": 2, "gpt_j_residual": True},
    {"recompute": True},
    *(
        {"attention_config": [[[kind], "all"]], "sparsity_config": SPARSITY}
        for kind in ["local", "sparse_fixed", "sparse_variable", "bigbird", "bslongformer"]
    ),
]
TEXTS = ["a", "", "a prompt close to the limit...", "some words", "a", "and a few more words"]


@pytest.mark.parametrize("values", VARIANTS, ids=lambda values: str(values)[:50])
def test_decoding_equals_a_full_pass(values):
    """The rows reach the model's last position at different steps."""
    model = random_model(**values)
    model.tokenizer._eod = -1  # so that no row ends early
    prompts = [Prompt(list(range(1, 1 + length)), 32 - length) for length in (1, 30, 9)]
    results = continue_prompts(model, prompts, Sampling(temperature=1), keep_logits=True)
    for prompt, result in zip(prompts, results, strict=True):
        assert len(result.tokens) == prompt.max_new_tokens
        whole = model.model.forward(Context(torch.tensor([[*prompt.tokens, *result.tokens]])))
        expected = whole[0, len(prompt.tokens) - 1 : -1]
        torch.testing.assert_close(torch.tensor(result.logits), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 0.9, "top_k": 40, "top_p": 0.9}])
def test_batched_equals_one_at_a_time(sampling):
    model = random_model(inference_batch_size=4, **sampling)
    alone = [generate_samples(model, [text], number)[0] for number, text in enumerate(TEXTS)]
    assert without_timing(generate_samples(model, TEXTS)) == without_timing(alone)


def test_the_seed_and_the_prompts_number_decide_the_draws():
    def logits(seed):
        model = random_model(temperature=1.0, seed=seed, return_logits=True, maximum_tokens=8)
        return [sample["logits"] for sample in generate_samples(model, ["a", "a"])]

    first, second = logits(1)
    assert first != second
    assert logits(1) == [first, second]
    assert logits(2)[0] not in (first, second)


def test_the_cache_makes_each_pass_one_token_long():
    model = random_model()
    shapes = []
    model.model.module.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    continue_prompts(model, [Prompt([1, 2, 3], 3), Prompt([4], 2)], Sampling())
    assert shapes == [(2, 3), (2, 1), (2, 1)]


@given(
    window=st.integers(1, 12),
    lengths=st.lists(st.integers(1, 20), min_size=1, max_size=3),
    new_tokens=st.integers(1, 12),
)
@settings(max_examples=15, deadline=None, derandomize=True)
def test_the_cache_holds_only_a_sliding_window(window, lengths, new_tokens):
    model = random_model(pos_emb="alibi", sliding_window_width=window)
    model.tokenizer._eod = -1
    attention, slots = model.model.module.blocks[0].attention, []
    attention.register_forward_hook(lambda *_: slots.append(attention.layer_past.slots.shape[2]))
    prompts = [Prompt(list(range(1, 1 + length)), new_tokens) for length in lengths]
    results = continue_prompts(model, prompts, Sampling(), keep_logits=True)
    assert max(slots) <= window + 1
    attention._forward_hooks.clear()
    for prompt, result in zip(prompts, results, strict=True):
        whole = model.model.forward(Context(torch.tensor([[*prompt.tokens, *result.tokens]])))
        expected = whole[0, len(prompt.tokens) - 1 : -1]
        torch.testing.assert_close(torch.tensor(result.logits), expected, atol=1e-4, rtol=1e-4)


def test_padding_rows_are_never_sampled():
    model = random_model(vocab_size=2048)
    (result,) = continue_prompts(model, [Prompt([1], 31)], Sampling(temperature=100), True)
    assert 256 < max(result.tokens) < 512
    assert len(result.logits[0]) == 512


@pytest.mark.parametrize("steps_between_reads", [1, 8])
def test_a_row_ends_at_the_end_of_document_or_a_stop_text(monkeypatch, steps_between_reads):
    monkeypatch.setattr(decoding, "_steps_between_reads", lambda _: steps_between_reads)
    model = random_model()
    script = iter(torch.tensor([list(b"ab\0defghijkl"), list(b"abc.\nfghijkl"), [65] * 12]).T)
    monkeypatch.setattr(Sampling, "choose", lambda *_: next(script))
    prompts = [Prompt([1], 12), Prompt([1], 12, stop_texts=["?", ".\n"]), Prompt([1], 10)]
    results = continue_prompts(model, prompts, Sampling(), keep_logits=True)
    assert [(bytes(r.tokens), r.stopped, len(r.logits)) for r in results] == [
        (b"ab", True, 2),
        (b"abc.\n", True, 5),
        (b"A" * 10, False, 10),
    ]


def test_records_tell_of_the_length_limit():
    model = random_model(seq_length=16, maximum_tokens=4)
    fits, cut, too_long = generate_samples(model, ["x" * 12, "x" * 13, "x" * 16])
    assert list(fits) == ["context", "text", "length", "finished", "message", "duration_seconds"]
    assert (fits["length"], fits["finished"], fits["message"]) == (4, False, None)
    assert cut["length"] == 3 and "cut at seq_length (16)" in cut["message"]
    assert (too_long["text"], too_long["length"]) == (None, 0)
    assert "has 16 tokens" in too_long["message"]
    assert generate_samples(model, ["x" * 16])[0]["message"] == too_long["message"]
