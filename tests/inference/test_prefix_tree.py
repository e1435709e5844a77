import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron.inference import prefix_tree
from megatron.inference.prefix_tree import shared_lengths, tree_context
from megatron.inference.scoring import score_continuations
from megatron.model import Context
from tests.inference.helpers import random_model
from tests.inference.test_decoding import VARIANTS
from tests.inference.test_scoring import by_a_full_pass
from tests.model.mixers.attention_models import GATED, HYBRID, MLA, SINKS, WINDOWS
from tests.model.mixers.recurrent.test_layouts import MAMBA

EXAMPLES = list(range(1, 19))
QUESTIONS = [[*EXAMPLES, 40, 41], [*EXAMPLES, 50], [60, 61, 62, 63], [1, 2, 70]]
ANSWERS = [[5], [6, 7], [6, 7, 8], [9, 8, 7, 6, 5, 4, 3, 2, 1]]
PAIRS = [(question, answer) for answer in ANSWERS for question in QUESTIONS]
EXPERTS = {"moe_num_experts": 4, "moe_top_k": 2, "moe_router_type": "topk"}
MODELS = [WINDOWS, SINKS, GATED | {"rope_scaling": None}, MLA, HYBRID, EXPERTS]


def record_passes(model):
    shapes = []
    model.model.module.register_forward_pre_hook(lambda _, inputs: shapes.append(inputs[0].shape))
    return shapes


@pytest.mark.parametrize("keys", [*VARIANTS, *MODELS], ids=lambda keys: str(keys)[-50:])
def test_scores_with_shared_prefixes_equal_a_pass_for_each(keys):
    model = random_model(**keys)
    expected = [by_a_full_pass(model, *pair) for pair in PAIRS]
    shapes = record_passes(model)
    scores = score_continuations(model, PAIRS)
    assert [score.log_probability for score in scores] == pytest.approx(expected, rel=1e-4)
    assert shapes[0][0] == 1


def test_each_distinct_prefix_is_run_once():
    model = random_model()
    shapes = record_passes(model)
    pairs = [(question, answer) for question, answer in PAIRS if len(question) > 10]
    score_continuations(model, pairs)
    texts = [(*question, *answer[:-1]) for question, answer in pairs]
    prefixes = {text[:end] for text in texts for end in range(1, len(text) + 1)}
    assert shapes == [(1, len(prefixes))]


@pytest.mark.parametrize("keys", [{"mixer": [MAMBA, "attention"]}, GATED])
def test_recurrent_mixers_and_longrope_score_whole_rows(keys):
    """Under longrope, the short rows must not take the angles of the long ones in their batch."""
    model = random_model(**keys)
    expected = [by_a_full_pass(model, *pair) for pair in PAIRS]
    scores = score_continuations(model, PAIRS)
    assert [score.log_probability for score in scores] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_a_pass_has_no_more_tokens_than_a_batch_of_whole_rows(batch_size):
    model = random_model(inference_batch_size=batch_size)
    pairs = [(EXAMPLES, [first, 3, 4, 5, 6]) for first in range(40)]
    shapes = record_passes(model)
    scores = score_continuations(model, pairs)
    assert max(shape.numel() for shape in shapes) <= batch_size * 22
    assert scores[-1].log_probability == pytest.approx(by_a_full_pass(model, *pairs[-1]), rel=1e-5)


def test_no_dense_mask_exceeds_the_limit(monkeypatch):
    """With grouped heads, a bias, a cap or sinks, every head gets a matrix of that size."""
    monkeypatch.setattr(prefix_tree, "MAX_TAIL_SCORES", 100)
    model, sizes = random_model(num_kv_heads=2), []

    def record(_, inputs, options):
        query, key, _ = inputs
        if options.get("positions"):
            sizes.append(len(query) * query.shape[2] * key.shape[2])

    model.model.module.blocks[0].attention.core.register_forward_pre_hook(record, with_kwargs=True)
    pairs = [([*EXAMPLES, *[first] * (1 + first % 6)], [3]) for first in range(30, 50)]
    scores = score_continuations(model, pairs)
    assert sizes
    assert max(sizes) <= 100
    expected = [by_a_full_pass(model, *pair) for pair in pairs]
    assert [score.log_probability for score in scores] == pytest.approx(expected, rel=1e-4)


MODEL = random_model(pos_emb="alibi", sliding_window_width=4)


@given(st.lists(st.lists(st.integers(1, 2), min_size=1, max_size=9), min_size=1, max_size=6))
@settings(max_examples=40, deadline=None, derandomize=True)
def test_every_token_of_any_rows_gets_its_own_logits(rows):
    """The rows are in any order, and may repeat or begin one another."""
    context, places = tree_context(rows, shared_lengths(rows), torch.device("cpu"))
    logits = MODEL.model.forward(context)[0]
    for row, own in zip(rows, places, strict=True):
        expected = MODEL.model.forward(Context(torch.tensor([row])))[0]
        torch.testing.assert_close(logits[own[: len(row)]], expected, atol=1e-4, rtol=1e-4)
