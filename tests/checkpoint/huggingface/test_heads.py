"""Sequence classifiers and embedding models, to and from `transformers`."""

import json
import shutil

import pytest
import torch

from megatron.checkpoint import open_checkpoint
from megatron.engines.outputs import sequence_outputs
from megatron.errors import UserError
from megatron.tasks import task_of
from megatron.tokenizer import build_tokenizer
from tests.checkpoint.huggingface.helpers import (
    TOKENS,
    assert_same_bits,
    edit_json,
    our_model,
    random_model,
    relative_error,
    stored_tensors,
    their_model,
    train_each,
)
from tests.checkpoint.huggingface.test_export import SIZES, config_of, exported
from tests.support.harness import run_ranks
from tests.tasks.helpers import data_keys, examples

CLASSIFIER = "AutoModelForSequenceClassification"
TEXTS = [row["text"] for row in examples("single", 8)]
KINDS = {
    "pythia": "single",
    "gpt2": "multi",
    "llama": "value",
    "mistral": "values",
    "qwen2": "single",
    "qwen3": "multi",
    "mixtral": "single",
    "qwen3-moe": "single",
}
"""A model of every family."""
TUNING = {"finetune": True, "device": "cpu", "compile": False, "seq_length": 48}
TUNING |= {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 8, "train_iters": 2}
TUNING |= {"optimizer": {"type": "Adam", "params": {"lr": 0.02}}}


def our_outputs(location, texts=TEXTS):
    model = our_model(location)
    return sequence_outputs(model, build_tokenizer(model.config.tokenizer).tokenize_batch(texts))


def tuning(folder, kind, **keys):
    return TUNING | data_keys(kind, folder) | {"save": str(folder), "log_dir": str(folder)} | keys


@pytest.fixture(scope="module")
def runs(saved, corpus, tmp_path_factory):
    starts = {(name, kind): {"load": str(saved(name))} for name, kind in KINDS.items()}
    starts |= {(name, "pairs"): {"load": str(saved(name))} for name in ("gpt2", "qwen3")}
    starts["no spare row", "single"] = SIZES | {
        **{key: corpus[key] for key in ("tokenizer_type", "vocab_file")},
        **{"max_position_embeddings": 48, "make_vocab_size_divisible_by": 1, "finetune": False},
    }
    folders = {case: tmp_path_factory.mktemp("run") for case in starts}
    run_ranks(1, train_each, [tuning(folders[case], case[1], **starts[case]) for case in starts])
    return folders


@pytest.mark.parametrize("case", [*KINDS.items(), ("no spare row", "single")])
def test_the_pipeline_predicts_what_we_do(runs, tmp_path, case):
    from transformers import PreTrainedTokenizerFast, pipeline

    folder = exported(runs[case], tmp_path / "out")
    their_model(folder, CLASSIFIER)
    # AutoTokenizer would split the text of any Qwen2 model by Qwen's rules.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder) if case[0] == "qwen2" else None
    classify = pipeline("text-classification", str(folder), tokenizer=tokenizer, top_k=None)
    outputs = our_outputs(runs[case])
    ours = task_of(our_model(runs[case]).config.task).predictions(outputs)
    for row, theirs in zip(ours, classify(TEXTS, batch_size=4), strict=True):
        scores = row.get("scores") or row.get("values") or {"0": row["value"]}
        assert {each["label"]: each["score"] for each in theirs} == pytest.approx(scores, abs=1e-4)
    torch.testing.assert_close(our_outputs(folder), outputs)


@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
def test_an_embedding_model_pools_its_last_token_in_sentence_transformers(runs, tmp_path, name):
    from sentence_transformers import SentenceTransformer

    run = runs[name, "pairs"]
    folder, ours = exported(run, tmp_path / "out"), our_outputs(run)
    their_model(folder, "AutoModel")
    theirs = SentenceTransformer(str(folder), local_files_only=True).encode(TEXTS, batch_size=4)
    assert relative_error(torch.from_numpy(theirs), ours) < 1e-5
    torch.testing.assert_close(our_outputs(folder), ours)

    exported(run, folder)
    edit_json(folder / "1_Pooling/config.json", include_prompt=False)
    with pytest.raises(UserError, match=r"holds 1_Pooling/config\.json, which .* has changed"):
        exported(run, folder)


def saved_classifier(name, folder, corpus, **keys):
    model = random_model(name, CLASSIFIER, pad_token_id=306, **keys)
    model.save_pretrained(folder)
    shutil.copy(corpus["vocab_file"], folder)
    return model


@pytest.mark.parametrize("name", KINDS)
def test_their_classifier_loads_and_comes_back_bit_for_bit(corpus, tmp_path, name):
    names = dict(enumerate("zyxwvutsrqp"))  # neither the names nor the ids as text are sorted
    theirs = saved_classifier(name, tmp_path / "in", corpus, id2label=names)
    ours = our_model(tmp_path / "in")
    assert ours.config.task.label_names == list(names.values())
    assert ours.config.task.problem_type == "single_label_classification"
    outputs = sequence_outputs(ours, TOKENS.tolist())
    assert relative_error(outputs, theirs(TOKENS).logits.detach()) < 1e-5
    folder = exported(tmp_path / "in", tmp_path / "out")
    assert_same_bits(stored_tensors(folder), stored_tensors(tmp_path / "in"))
    for key in ("architectures", "id2label", "pad_token_id"):
        assert config_of(folder)[key] == config_of(tmp_path / "in")[key]


def test_their_classifier_is_trained_further_with_its_own_head(corpus, tmp_path):
    saved_classifier("llama", tmp_path / "in", corpus, id2label={0: "eel", 1: "cat", 2: "dog"})
    values = tuning(tmp_path, "single", load=str(tmp_path / "in"), extra_save_iters=[0])
    run_ranks(1, train_each, [values])
    torch.testing.assert_close(our_outputs(tmp_path / "global_step0"), our_outputs(tmp_path / "in"))
    assert open_checkpoint(str(tmp_path)).settings["label_names"] == ["eel", "cat", "dog"]


def test_labels_that_a_config_leaves_out_or_gets_wrong(corpus, tmp_path):
    saved_classifier("gpt2", tmp_path, corpus)
    config = tmp_path / "config.json"
    assert "id2label" not in json.loads(config.read_text())
    assert open_checkpoint(str(tmp_path)).settings["label_names"] == ["LABEL_0", "LABEL_1"]
    edit_json(config, num_labels=1)
    assert open_checkpoint(str(tmp_path)).settings["problem_type"] == "regression"
    with pytest.raises(UserError, match=r"score\.weight is \(1, 32\), but \(2, 32\) there"):
        our_model(tmp_path)
    edit_json(config, id2label={"1": "a", "2": "b"})
    with pytest.raises(UserError, match=r"config\.json: id2label must give a name for each"):
        open_checkpoint(str(tmp_path))
