import json
import os
import shutil

import pytest

from tests.checkpoint.huggingface.helpers import random_model
from tests.inference.helpers import SHAPE, phrase, write_tasks
from tests.support import harness


@pytest.fixture(scope="session", autouse=True)
def offline_data_sets():
    os.environ.update(
        HF_DATASETS_OFFLINE="1", HF_UPDATE_DOWNLOAD_COUNTS="0", HF_HUB_DISABLE_TELEMETRY="1"
    )


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory):
    """The config of a finished run. Its embedding has 305 rows for 301 tokens."""
    folder = tmp_path_factory.mktemp("trained")
    values = corpus | SHAPE
    values |= {
        "pos_emb": "rotary",
        "make_vocab_size_divisible_by": 5,
        "optimizer": {"type": "Adam", "params": {"lr": 5e-3}},
        "train_micro_batch_size_per_gpu": 8,
        "train_iters": 300,
        "eval_iters": 1,
        "extra_save_iters": [0],
        "compile": False,
        "save": str(folder / "checkpoints"),
        "log_dir": str(folder / "logs"),
    }
    harness.train(values)
    return values


@pytest.fixture(scope="session")
def tasks(tmp_path_factory):
    """The config keys of four local tasks."""
    pytest.importorskip("lm_eval")
    folder = tmp_path_factory.mktemp("tasks") / "own"
    return {"eval_tasks": write_tasks(folder), "eval_task_dir": str(folder)}


@pytest.fixture(scope="session")
def hugging_face(corpus, tmp_path_factory):
    """The folder of a random Qwen2, whose embedding is tied, and that model in `transformers`."""
    folder, model = tmp_path_factory.mktemp("qwen2"), random_model("qwen2")
    model.save_pretrained(folder)
    shutil.copy(corpus["vocab_file"], folder)
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}{{ m.content }}|{% endfor %}{{ '>' if add_generation_prompt }}"
    )
    return folder, model.requires_grad_(False)


@pytest.fixture(scope="session")
def classifier(hugging_face, tmp_path_factory):
    """A checkpoint with those weights, and a new head for three labels."""
    folder = tmp_path_factory.mktemp("classifier")
    rows = [{"text": phrase(n, 3), "label": "abc"[n % 3]} for n in range(6)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    values = {
        "load": str(hugging_face[0]),
        "finetune": True,
        "task": "classification",
        "seq_length": 60,
        "train_data_paths": [str(folder / "rows.jsonl")],
        "optimizer": {"type": "Adam", "params": {"lr": 1e-12}},
        "train_micro_batch_size_per_gpu": 2,
        "train_iters": 1,
        "device": "cpu",
        "compile": False,
        "save": str(folder / "save"),
        "log_dir": str(folder / "logs"),
    }
    harness.train(values)
    return folder / "save"
