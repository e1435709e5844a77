"""`megatron.api`, against `transformers` on the same weights."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

from megatron.api import load
from megatron.checkpoint import open_checkpoint
from megatron.errors import UserError
from megatron.mpu.sharding import whole
from tests.inference.helpers import phrase, their_score, their_states

TEXTS = [phrase(0, 4), "a", phrase(9, 1), phrase(30, 6)]


@pytest.fixture(scope="module")
def model(hugging_face):
    return load(hugging_face[0], device="cpu")


def test_scores_and_embeddings_are_those_of_transformers(model, hugging_face):
    theirs, sequences = hugging_face[1], model.tokenizer.tokenize_batch(TEXTS)
    assert_close(model.embed(iter(TEXTS)), F.normalize(their_states(theirs, sequences)))
    assert_close(model.embed(TEXTS[0]), model.embed(TEXTS)[0])
    for ids, score in zip(sequences, model.score(TEXTS), strict=True):
        expected = {"log_probability": their_score(theirs, ids), "tokens": len(ids) - 1}
        assert score == pytest.approx(expected, rel=1e-5)
    assert not dist.is_initialized()


def test_a_token_across_the_end_of_the_prompt_is_scored(model, hugging_face):
    ids = model.tokenizer.tokenize("X the")
    assert len(ids) == 2
    expected = {"log_probability": their_score(hugging_face[1], ids), "tokens": 1}
    assert model.score(" the", prompt="X") == pytest.approx(expected, rel=1e-5)
    assert model.score(["he"], prompt="X t") == [pytest.approx(expected, rel=1e-5)]


def test_generation_is_that_of_transformers(model, hugging_face):
    for text, ours in zip(TEXTS, model.generate(TEXTS, maximum_tokens=6), strict=True):
        ids = torch.tensor([model.tokenizer.tokenize(text)])
        theirs = hugging_face[1].generate(ids, max_new_tokens=6, suppress_tokens=range(301, 307))
        assert ours == model.tokenizer.detokenize(theirs[0, ids.shape[1] :].tolist())
    assert model.chat("Hello", maximum_tokens=9) == model.generate("Hello|>", maximum_tokens=9)
    drawn = [
        model.generate("a", temperature=2, maximum_tokens=9, **seed)
        for seed in ({}, {}, *[{"seed": 5}] * 2)
    ]
    assert drawn[0] != drawn[1] and drawn[2] == drawn[3]


def test_a_classifier_gives_its_labels_and_embeds_too(classifier, hugging_face, model):
    loaded, stored = load(classifier, device="cpu"), open_checkpoint(str(classifier))
    weight = stored.tensors(loaded.config.model).read("head.score.weight", whole((3, 32)))
    states = their_states(hugging_face[1], model.tokenizer.tokenize_batch(TEXTS))
    assert_close(loaded.embed(TEXTS), F.normalize(states))
    for ours, row in zip(loaded.classify(TEXTS), (states @ weight.T).softmax(1), strict=True):
        assert ours["scores"] == pytest.approx(dict(zip("abc", row.tolist(), strict=True)), 1e-5)
        assert ours["label"] == "abc"[row.argmax()]
    for call in (loaded.generate, loaded.score, model.classify):
        with pytest.raises(UserError, match="needs a model whose task is"):
            call("a")


def test_a_gpt_neox_checkpoint_loads_whatever_its_layout(neox_dir, monkeypatch):
    run = neox_dir / "runs" / "tp2-pp2"
    monkeypatch.chdir(run)
    loaded = load("step10", "config.yml", device="cpu")
    assert loaded.config.parallel.ranks_per_model == 1
    tokens = json.loads(Path("expected.json").read_text())["logits_input"]
    logits = torch.from_numpy(np.load("logits_step10.npy")).log_softmax(-1)
    count = next(n for n in range(12, 1, -1) if _round_trips(loaded.tokenizer, tokens[:n]))
    expected = sum(logits[place, tokens[place + 1]].item() for place in range(count - 1))
    score = loaded.score(loaded.tokenizer.detokenize(tokens[:count]))
    assert score["log_probability"] == pytest.approx(expected, rel=1e-4)


def _round_trips(tokenizer, ids):
    return tokenizer.tokenize(tokenizer.detokenize(ids)) == ids


def test_texts_that_are_missing_empty_or_too_long(model):
    assert (model.score([]), model.generate([]), model.embed([]).shape) == ([], [], (0, 32))
    with pytest.raises(UserError, match="text 1 is nan"):
        model.embed(["a", float("nan")])
    with pytest.raises(UserError, match=r"text 1: .* is empty"):
        model.score(["a", " "])
    with pytest.raises(UserError, match="unknown option max_new_tokens"):
        model.generate("a", max_new_tokens=3)
    with pytest.warns(UserWarning, match=r"1 texts were cut to seq_length \(64\)"):
        assert model.score(["a", phrase(0, 99)])[1]["tokens"] == 63
    with pytest.warns(UserWarning, match="prompt 0: .* leaves no room"):
        assert model.generate(phrase(0, 99)) == ""


def test_inference_does_not_import_the_compiler(hugging_face):
    """It takes longer to import than PyTorch does."""
    script = (
        "import sys; from megatron.api import load; model = load(sys.argv[1], device='cpu'); "
        "model.generate('a', maximum_tokens=2); model.score(['b', 'c'], prompt='a b'); "
        "model.embed(['a', 'b c']); print(*sys.modules)"
    )
    modules = subprocess.check_output([sys.executable, "-c", script, hugging_face[0]], text=True)
    assert "megatron.api" in modules.split()
    assert "torch._dynamo" not in modules.split()
