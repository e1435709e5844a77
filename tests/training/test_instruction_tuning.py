"""The loss on the answers alone, against `transformers` on padded rows."""

import shutil

import numpy as np
import pytest
import torch

from megatron.checkpoint import open_checkpoint
from megatron.config import Config, Settings
from megatron.diagnostics import assembly
from megatron.mpu.sharding import whole
from megatron.training.run import plan_run
from tests.checkpoint.huggingface.helpers import random_model
from tests.data.helpers import write
from tests.data.test_labels import write_labels
from tests.support import harness, probes
from tests.support.probes import layout

# They fill four samples of 32 + 1 tokens, with 3 to 30 scored tokens in each.
LENGTHS = [33, 20, 13, 12, 11, 9, 8, 7, 6, 2]
PROMPTS = [30, 0, 2, 11, 3, 4, 0, 6, 1, 1]
PADDED = {"pack_impl": "unpacked", "document_masking": False, "train_batch_size": len(LENGTHS)}


@pytest.fixture(scope="module", params=["pythia", pytest.param("gpt2", marks=pytest.mark.slow)])
def case(request, tmp_path_factory, corpus):
    """The config, and the gradients and the loss of `transformers` on all the examples."""
    folder, random = tmp_path_factory.mktemp("chat"), np.random.default_rng(0)
    documents = [random.integers(301, size=length).tolist() for length in LENGTHS]
    model = random_model(request.param)
    model.config.update(dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0))
    model.save_pretrained(folder / "model")
    shutil.copy(corpus["vocab_file"], folder / "model")
    values = {
        "load": str(folder / "model"),
        "finetune": True,
        "instruction_tuning": True,
        "data_path": write(folder / "p_chat_document", documents),
        "split": "1",
        "seq_length": 32,
        "train_batch_size": 4,
        "train_micro_batch_size_per_gpu": 1,
        "train_iters": 1,
        "optimizer": {"type": "Adam", "params": {"lr": 1e-2}},
        "device": "cpu",
        "compile": False,
    }
    write_labels(folder / "p_chat_label_document", documents, PROMPTS)

    tokens = torch.tensor([ids + [0] * (33 - len(ids)) for ids in documents])
    is_real = torch.arange(33) < torch.tensor(LENGTHS)[:, None]
    is_answer = is_real & (torch.arange(33) >= torch.tensor(PROMPTS)[:, None])
    loss = model(tokens, attention_mask=is_real, labels=tokens.where(is_answer, -100)).loss
    loss.backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    model.save_pretrained(folder / "gradients")  # to be read under our names
    stored = open_checkpoint(str(folder / "gradients"))
    tensors = stored.tensors(Config.from_values(stored.settings).model)
    gradients = {name: tensors.read(name, whole(shape)) for name, shape in tensors.shapes.items()}
    return values, gradients, loss.item()


def _first_steps(configs):
    answers = []
    for values in configs:
        engine, [batch] = probes.start(values)
        engine.accumulate(batch)
        blocks = probes.blocks_of(engine, lambda shard: shard.values.grad)
        answers.append((blocks, float(engine.update().loss)))
    return answers


@pytest.mark.parametrize(
    "layouts",
    [
        [layout(), layout(train_micro_batch_size_per_gpu=4), layout(**PADDED)],
        [
            layout(data=2),
            layout(data=2, zero=3, **PADDED),
            layout(tensor=2, sequence=True),
            layout(pipe=2),
            layout(context_parallel_size=2) | {"num_gpus": 2},
        ],
    ],
    ids=["one process", "two ranks"],
)
def test_the_loss_and_gradients_are_those_of_transformers(case, layouts):
    values, gradients, loss = case
    configs = [values | keys for keys in layouts]
    by_rank = harness.run_ranks(layouts[0]["num_gpus"], _first_steps, configs)
    for keys, answers in zip(layouts, zip(*by_rank, strict=True), strict=True):
        assert answers[0][1] == pytest.approx(loss, rel=1e-5), keys
        ours = probes.assemble([blocks for blocks, _ in answers])
        assert max(assembly.relative_errors(ours, gradients).values()) < 1e-4, keys


def test_a_run_validates_on_the_answers_and_resumes_to_the_same_losses(case, tmp_path):
    values, _, loss = case
    paths = [values["data_path"]]
    values = values | {"data_path": None, "train_data_paths": paths, "valid_data_paths": paths}
    values |= {"eval_iters": 1}
    values |= {"train_iters": None, "train_epochs": 4, "log_interval": 1, "eval_interval": 2}
    values |= {"train_label_data_paths": [paths[0].replace("chat_document", "chat_label_document")]}
    metrics = harness.train(values | {"log_dir": str(tmp_path / "whole")})
    losses = harness.column(metrics, "loss")
    assert losses[0] == pytest.approx(loss, rel=1e-5)
    assert harness.column(metrics, "valid_loss")[0] == pytest.approx(losses[2], rel=1e-5)
    broken = values | {"log_dir": str(tmp_path / "broken"), "save": str(tmp_path / "save")}
    harness.train(broken | {"exit_interval": 2})
    assert harness.column(harness.train(broken), "loss") == losses

    shown = list(plan_run(Settings().updated(values, "the test"), 1).show_step(1))
    assert sum(len(sample["answers"]) for sample in shown) == len(LENGTHS)
