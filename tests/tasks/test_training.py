"""Whole runs: what they log, what they start from, and how they resume."""

import json

import pytest
import torch

from megatron.checkpoint import open_checkpoint
from megatron.checkpoint.new_head import WithNewHead
from megatron.config import ModelConfig, Settings, TokenizerConfig, read_files
from megatron.diagnostics import assembly
from megatron.diagnostics.verification import verify
from megatron.engines import outputs
from megatron.errors import UserError
from megatron.model import Context
from megatron.model.packing import Packed
from megatron.mpu import ALONE
from megatron.mpu.sharding import whole
from megatron.mpu.startup import world_size
from megatron.training.loop import train
from megatron.training.starting import build_engine
from tests.support.harness import ROOT, column, read_metrics, run_ranks, run_script, write_config
from tests.support.probes import assemble, blocks_of, layout
from tests.tasks.helpers import data_keys, examples, planned, write_lines


def _train_each(configs):
    outputs._TOKENS_IN_A_PASS, outputs._PASSES_IN_A_ROUND = 60, 2  # several uneven rounds
    for values in configs:
        train(Settings().updated(values, "the test"))


def places(folder):
    return {"save": str(folder / "save"), "log_dir": str(folder / "logs")}


def weights(values, name):
    stored = open_checkpoint(values["save"]).tensors(None)
    return stored.read(name, whole(stored.shapes[name]))


@pytest.mark.parametrize("kind", ["single", "pairs"])
def test_a_run_resumes_exactly_and_on_other_layouts(small, tmp_path, kind):
    values = small | data_keys(kind, tmp_path, train=21, valid=13)
    values |= {"train_iters": 6, "eval_interval": 2, "hidden_dropout": 0.1}
    straight, resumed, moved = (values | places(tmp_path / name) for name in "abc")
    stop = {"exit_interval": 2}
    run_ranks(1, _train_each, [straight, resumed | stop, resumed, moved | stop])
    run_ranks(2, _train_each, [moved | stop | layout(data=2, zero=1), moved | layout(pipe=2)])
    expected, same, close = (read_metrics(run["log_dir"]) for run in (straight, resumed, moved))
    assert column(expected, "valid_examples") == [13] * 3
    for key in ("loss", "grad_norm", "tokens", "valid_loss", "valid_accuracy", "valid_examples"):
        assert column(same, key) == column(expected, key)
        assert column(close, key) == pytest.approx(column(expected, key), rel=1e-3)
    name = "block0.attention.dense.weight"
    assert torch.equal(weights(resumed, name), weights(straight, name))

    run = planned(values)
    seen = run.data.sets["train"].lengths[run.samples("train").locate(torch.arange(48).numpy())]
    assert column(expected, "tokens")[-1] == seen.sum()
    write_lines(tmp_path / f"{kind}.jsonl", examples(kind, 21, seed=5))
    with pytest.raises(UserError, match=f"{kind}.jsonl does not hold what"):
        planned(resumed)


def test_a_head_is_kept_only_for_its_own_task_and_labels(small, corpus, tmp_path):
    steps = {"train_iters": 2, "no_weight_tying": True}
    base = small | steps | places(tmp_path / "base") | {"data_path": corpus["data_path"]}
    values = small | steps | data_keys("single", tmp_path)
    first = values | places(tmp_path / "first") | {"load": base["save"], "finetune": True}
    first["label_names"] = ["eel", "dog", "cat"]
    run_ranks(1, _train_each, [base, first])

    def start(labels, **keys):
        path = write_lines(tmp_path / "next.jsonl", [{"text": "a", "label": n} for n in labels])
        keys = {"train_data_paths": [path], "valid_data_paths": None, "task": None} | keys
        run = planned(values | {"load": first["save"], "finetune": True} | keys)
        return isinstance(run.source, WithNewHead), run.config.task.label_names

    assert start(["cat", "dog", "eel"]) == start([0, 1, 2]) == (False, ["eel", "dog", "cat"])
    assert start(["cat", "dog", "elk"]) == (True, ["cat", "dog", "elk"])
    assert start([0, 1]) == (True, ["0", "1"])
    assert start([0.5, 1.5]) == (True, ["0"])
    assert start([0], task="embedding", positive_key="text") == (True, None)
    back = planned(base | {"save": None, "load": first["save"], "finetune": True, "task": "lm"})
    tensors, name = back.source.tensors(back.config.model), "head.norm.weight"
    assert "head.weight" in tensors.shapes and "head.score.weight" not in tensors.shapes
    assert torch.equal(tensors.read(name, whole((32,))), weights(first, name))

    with pytest.raises(UserError, match=r"task is classification, but lm there\. Set finetune"):
        planned(values | {"load": base["save"]})
    with pytest.raises(UserError, match=r"label_names is .* another save folder"):
        planned(first | {"label_names": ["cat", "dog", "eel"]})


def test_a_gpt_neox_checkpoint_gives_its_body(neox_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(neox_dir / "runs/tp2-pp2")
    theirs = read_files(["config.yml"]).values
    keys = [*ModelConfig.model_fields, *TokenizerConfig.model_fields, "optimizer"]
    values = {key: theirs[key] for key in keys if key in theirs} | data_keys("multi", tmp_path)
    values |= places(tmp_path) | {"load": "step10", "finetune": True, "extra_save_iters": [0]}
    values |= {"train_iters": 2, "train_batch_size": 8, "device": "cpu", "compile": False}
    run_ranks(1, _train_each, [values])
    assert column(read_metrics(values["log_dir"]), "valid_examples") == [11]
    model = planned(values).config.model
    ours, stored = (open_checkpoint(*at).tensors(model) for at in ([values["save"], 0], ["step10"]))
    assert ours.shapes.keys() - stored.shapes.keys() == {"head.score.weight"}
    for name in ours.shapes.keys() & stored.shapes.keys():
        box = whole(ours.shapes[name])
        assert torch.equal(ours.read(name, box), stored.read(name, box).float())


def _packed_and_alone(configs):
    pairs = []
    for values in configs:
        run = planned(values)
        model = build_engine(run).model
        assembly.perturb(model.shards)
        sequences = run.data.sets["train"].sequences(torch.arange(8).numpy())
        packed = Packed(sequences, numbers=torch.arange(8).numpy() + 3)
        contexts = [packed.context(model.device, model.module.parallel, ALONE, packed.last_tokens)]
        for number, ids in enumerate(sequences, 3):
            row = torch.tensor([[*ids.tolist(), *[0] * (48 - len(ids))]])
            contexts.append(Context(row, first_sample=number, select=torch.tensor([len(ids) - 1])))
        together, *alone = model.p2p.forward(contexts)
        pairs.append((together, torch.cat(alone)))
    return pairs


def test_a_packed_example_gets_the_attention_positions_and_dropout_of_a_padded_one(small, tmp_path):
    values = small | data_keys("values", tmp_path) | {"hidden_dropout": 0.2}
    variants = [{"pos_emb": name} for name in ("sinusoidal", "alibi", "rpe", "none")]
    variants += [
        {"attention_config": [[[kind], 2]], "sparsity_config": {"block": 4}}
        for kind in ("local", "sparse_fixed", "bigbird")
    ]
    for packed, alone in run_ranks(1, _packed_and_alone, [values | v for v in variants])[0]:
        torch.testing.assert_close(packed, alone, atol=1e-5, rtol=1e-4)


def _gradients(configs):
    found = []
    for values in configs:
        run = planned(values, world_size())
        engine = build_engine(run)
        engine.accumulate(next(run.training_batches(engine.model)))
        scale = engine.gradient_scale
        found.append(blocks_of(engine, lambda shard, scale=scale: shard.values.grad / scale))
    return found


@pytest.mark.slow
def test_the_other_engine_and_half_precision_give_the_same_gradients(small, tmp_path):
    pytest.importorskip("deepspeed")
    values = small | data_keys("pairs", tmp_path) | layout(data=2, zero=1)
    variants = [
        {},
        {"engine": "deepspeed", "zero_optimization": {"stage": 3}},
        {"precision": "bf16"},
        {"precision": "fp16", "fp16": {"loss_scale": 64}},
    ]
    by_rank = run_ranks(2, _gradients, [values | variant for variant in variants])
    expected, *others = map(assemble, zip(*by_rank, strict=True))
    for found, tolerance in zip(others, (1e-4, 0.2, 0.03), strict=True):
        assert max(assembly.relative_errors(found, expected).values()) < tolerance


def test_verify_checks_a_task_on_its_layout(small, tmp_path):
    values = small | data_keys("pairs", tmp_path) | layout(tensor=2, sequence=True)
    run_ranks(2, verify, Settings().updated(values | {"hidden_dropout": 0.1}, "the test"))


def _graphs_and_losses(values):
    run = planned(values)
    engine = build_engine(run)
    losses, lengths = [], set()
    for batch in run.training_batches(engine.model):
        lengths |= {len(part.packed.tokens) // 16 for part in batch.parts}
        engine.accumulate(batch)
        losses.append(float(engine.update().loss))
    return torch._dynamo.utils.counters["stats"]["unique_graphs"], len(lengths), losses


@pytest.mark.slow
def test_one_compiled_graph_serves_every_length(small, tmp_path):
    values = small | data_keys("single", tmp_path, train=40) | {"pos_emb": "rotary"}
    [(graphs, lengths, losses)] = run_ranks(1, _graphs_and_losses, values | {"compile": True})
    assert graphs == 1 and lengths > 2
    assert losses == pytest.approx(run_ranks(1, _graphs_and_losses, values)[0][2], rel=1e-4)


@pytest.mark.slow
def test_the_documented_example_beats_the_majority_class(tmp_path):
    from transformers import pipeline

    def run(*command):
        result = run_script(*command, cwd=tmp_path)
        assert result.returncode == 0, result.stderr

    run("tools/datasets/label_docstrings.py", "data/docstrings")
    shorter = write_config(
        tmp_path / "shorter.yml", {"overrides": {"train_epochs": 1}, "compile": False}
    )
    run("deepy.py", "train.py", ROOT / "configs/finetune/docstrings.yml", shorter)
    run(
        "tools/ckpts/convert_neox_to_hf.py", "--input_dir=checkpoints/docstrings", "--output_dir=hf"
    )
    rows = list(
        map(json.loads, (tmp_path / "data/docstrings/valid.jsonl").read_text().splitlines())
    )
    labels = [row["label"] for row in rows]
    classify = pipeline("text-classification", str(tmp_path / "hf"), device="cpu")
    chosen = classify([row["text"] for row in rows], truncation=True, max_length=256)
    accuracy = sum(c["label"] == label for c, label in zip(chosen, labels, strict=True)) / len(rows)
    last = read_metrics(tmp_path / "logs/docstrings")[-1]
    assert (last["valid_accuracy"], last["valid_examples"]) == (accuracy, len(rows))
    assert accuracy > 2 * max(map(labels.count, labels)) / len(rows)
