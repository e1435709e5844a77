"""`deepy predict`."""

import json
import os
import shutil
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pytest
import torch
import torch.nn.functional as F
from pyarrow import parquet
from safetensors.torch import load_file, save_file

from megatron.api import load
from megatron.checkpoint.huggingface.export import ExportOptions, export
from megatron.checkpoint.locate import open_checkpoint
from megatron.config.parsing.reader import with_assignments
from megatron.engines import outputs
from megatron.errors import UserError
from megatron.inference import prediction
from megatron.inference.generation import prepare_generation
from megatron.inference.loading import StoredModel
from megatron.preprocessing import blocks
from megatron.training.loop import train
from tests.inference.helpers import phrase, read_samples, settings, their_score, their_states
from tests.support.harness import run_ranks, run_script, write_config

TEXTS = [phrase(3 * n, 1 + n % 5) for n in range(22)] + [phrase(0, 99)]


@pytest.fixture(autouse=True)
def with_input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_texts(TEXTS)


def write_texts(texts, name="in.jsonl"):
    Path(name).write_text("".join(json.dumps({"id": 1, "text": text}) + "\n" for text in texts))


def _predict(configs):
    prediction.ROUND, outputs._TOKENS_IN_A_PASS = 9, 32  # so that there are several of each
    for values in configs:
        prediction.predict(settings({"sample_input_file": "in.jsonl", "device": "cpu"} | values))


def test_the_command_labels_a_parquet_file_with_the_tuned_model(hugging_face, classifier):
    parquet.write_table(pa.table({"text": TEXTS}), "in.parquet", row_group_size=5)
    tuning = {"load": str(hugging_face[0]), "finetune": True, "save": str(classifier)}
    config = write_config(Path("tuning.yml"), tuning)
    result = run_script("deepy.py", "predict", config, "-i", "in.parquet")
    assert "wrote predictions.jsonl: 23 texts, 1 of them cut" in result.stdout, result.stderr
    with pytest.warns(UserWarning, match=r"1 texts were cut to seq_length \(60\)"):
        expected = load(classifier).classify(TEXTS)
    for line, wanted in zip(read_samples(Path("predictions.jsonl")), expected, strict=True):
        assert line == wanted | {"scores": pytest.approx(wanted["scores"], abs=1e-4)}


def test_an_exported_classifier_cuts_texts_where_its_training_did(classifier):
    export(open_checkpoint(str(classifier)), Path("exported"), ExportOptions())
    with pytest.warns(UserWarning, match=r"cut to seq_length \(60\)"):
        before, after = (load(model).classify(TEXTS[-1]) for model in (classifier, "exported"))
    assert after["scores"] == pytest.approx(before["scores"])
    assert load("exported", seq_length=62).config.seq_length == 62


def test_a_fine_tuning_config_means_the_tuned_model(corpus, hugging_face):
    base = str(hugging_face[0])
    values = corpus | {"load": base, "train_iters": 1, "extra_save_iters": [0], "eval_iters": 0}
    values |= {"optimizer": {"type": "Adam", "params": {"lr": 1e-3}}, "train_batch_size": 1}
    values |= {"device": "cpu", "compile": False}
    tuned, continued = values | {"save": "tuned", "lora_rank": 2}, values | {"save": "continued"}
    run_ranks(1, _train, [tuned, continued])

    def found(values, *assignments):
        stored = StoredModel.find(with_assignments(settings(values), assignments))
        return stored.checkpoint.location, stored.note

    assert found(tuned) == ("tuned/global_step1", None)
    assert found(tuned, "iteration=0") == ("tuned/global_step0", None)
    assert found(tuned, f"load={base}", "lora_rank=null")[0] == base
    assert found(continued, "load=null") == ("continued/global_step1", None)
    assert found(continued) == ("continued/global_step1", None)
    location, note = found(continued, f"load={base}")
    assert location == base
    assert "continued/global_step1, add --set load=null" in note


def _train(configs):
    for values in configs:
        train(settings(values))


def test_scores_and_embeddings_keep_their_order_on_any_layout(hugging_face):
    folder, theirs = hugging_face
    layouts = [
        {},
        {"model_parallel_size": 2, "sequence_parallel": True},
        {"pipe_parallel_size": 2},
        {"context_parallel_size": 2},
    ]
    configs = [
        keys | {"load": str(folder), "task": task, "sample_output_file": f"out/{task}{n}.jsonl"}
        for n, keys in enumerate(layouts)
        for task in ("lm", "embedding")
    ]
    run_ranks(2, _predict, configs)
    sequences = [ids[:64] for ids in load(folder).tokenizer.tokenize_batch(TEXTS)]
    scores = [their_score(theirs, ids) for ids in sequences]
    vectors = F.normalize(their_states(theirs, sequences))
    for n in range(len(layouts)):
        ours = [line["log_probability"] for line in read_samples(Path(f"out/lm{n}.jsonl"))]
        assert ours == pytest.approx(scores, rel=1e-5)
        ours = [line["embedding"] for line in read_samples(Path(f"out/embedding{n}.jsonl"))]
        torch.testing.assert_close(torch.tensor(ours), vectors)


def _faults(configs):
    messages = []
    for values in configs:
        with pytest.raises(UserError) as caught:
            _predict([values])
        messages.append(str(caught.value))
    return messages


def test_a_fault_leaves_an_earlier_output_as_it_was(hugging_face, classifier):
    Path("predictions.jsonl").write_text(earlier := '{"embedding":[1]}')
    write_texts([*TEXTS, ""], "empty.jsonl")
    os.mkfifo("pipe.jsonl")
    shutil.copytree(hugging_face[0], "broken")
    tensors = load_file("broken/model.safetensors")
    tensors["model.norm.weight"][:] = 3e38  # finite itself, but its products are not
    save_file(tensors, "broken/model.safetensors")
    cases = {
        "in.jsonl, line 1: the model's output is not finite": {
            "load": "broken",
            "task": "embedding",
        },
        'empty.jsonl, line 24: "text" is empty': {"sample_input_file": "empty.jsonl"},
        "in.jsonl, line 23: ": {"long_examples": "refuse"},
        "predict needs a file of records": {"sample_input_file": None},
        "cannot be read twice": {"sample_input_file": "pipe.jsonl"},
        "is part of the input": {"sample_output_file": "./in.jsonl"},
        "would hold plain JSON Lines": {"sample_output_file": "out.parquet"},
        "holds no classifier": {"task": "classification"},
        "another model": {
            "task": "classification",
            "label_names": ["x", "y"],
            "problem_type": "regression",
        },
    }
    before = set(Path().iterdir())
    [messages] = run_ranks(1, _faults, [{"load": str(hugging_face[0])} | c for c in cases.values()])
    for expected, message in zip(cases, messages, strict=True):
        assert expected in message
    assert set(Path().iterdir()) == before
    assert Path("predictions.jsonl").read_text() == earlier
    with pytest.raises(UserError, match="this one's is classification"):
        prepare_generation(settings({"load": str(classifier)}))


def _peaks(folder):
    blocks.BLOCK_BYTES, prediction.ROUND, peaks = 1 << 12, 128, []
    for count in (10, 400, 4000):
        write_texts(["a b"] * count)
        tracemalloc.start()
        values = {"load": folder, "task": "embedding", "sample_input_file": "in.jsonl"}
        prediction.predict(settings(values | {"device": "cpu"}), overwrite=True)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    return peaks


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(hugging_face):
    [(_, small, large)] = run_ranks(1, _peaks, str(hugging_face[0]))
    assert large < 1.3 * small
