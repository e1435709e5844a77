import pytest
import torch

from megatron.inference import scoring
from megatron.inference.decoding import Prompt, Sampling, continue_prompts
from megatron.inference.scoring import score_continuations
from megatron.model import Context
from tests.inference.helpers import random_model


def by_a_full_pass(model, context, continuation):
    tokens = torch.tensor([*context, *continuation][-33:])
    logits = model.model.forward(Context(tokens[None, :-1]))[0, -len(continuation) :]
    targets = tokens[-len(continuation) :]
    return -torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()


def record_logit_rows(model):
    rows = []
    model.model.module.register_forward_hook(lambda _, __, logits: rows.append(len(logits)))
    return rows


@pytest.mark.parametrize("most_scored", [5, 1000])
def test_scores_equal_a_full_pass_within_the_bound_on_logits(monkeypatch, most_scored):
    monkeypatch.setattr(scoring, "MAX_LOGITS", most_scored * 512)
    model = random_model(inference_batch_size=3)
    ids = list(range(1, 100))
    pairs = [(ids[:a], ids[50 : 50 + b]) for a, b in [(1, 1), (4, 9), (60, 12), (1, 32), (4, 2)]]
    expected = [by_a_full_pass(model, *pair) for pair in pairs]
    rows = record_logit_rows(model)
    scores = score_continuations(model, pairs)
    assert [score.log_probability for score in scores] == pytest.approx(expected, rel=1e-5)
    assert max(rows) <= most_scored


def test_a_continuation_past_the_models_reach_is_scored_whole():
    model = random_model()
    ids = list(range(1, 42))
    long, empty = score_continuations(model, [(ids[:1], ids[1:]), (ids, [])])
    expected = by_a_full_pass(model, ids[:1], ids[1:33]) + by_a_full_pass(model, ids[:33], ids[33:])
    assert long.log_probability == pytest.approx(expected, rel=1e-5)
    assert empty == (0, True)


def test_only_the_greedy_continuation_is_greedy():
    model = random_model()
    (greedy,) = continue_prompts(model, [Prompt([5, 6], 4)], Sampling())
    other = [*greedy.tokens[:-1], greedy.tokens[-1] ^ 1]
    scores = score_continuations(model, [([5, 6], greedy.tokens), ([5, 6], other)])
    assert [score.is_greedy for score in scores] == [True, False]


def test_answers_of_one_token_share_a_pass():
    model = random_model(inference_batch_size=1)
    rows = record_logit_rows(model)
    scores = score_continuations(model, [([5, 6], [answer]) for answer in range(4)])
    assert rows == [4]
    assert len(set(scores)) == 4
