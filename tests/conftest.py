import os
from pathlib import Path

import pytest
from hypothesis import settings

from tests.support.s3 import s3, s3_server  # noqa: F401

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def neox_dir():
    """GPT-NeoX's shipped configs, its key list and runs that it made."""
    if not os.environ.get("DEEPY_NEOX_DIR"):
        pytest.skip("DEEPY_NEOX_DIR does not name the folder of GPT-NeoX reference files")
    return Path(os.environ["DEEPY_NEOX_DIR"]).resolve()


@pytest.fixture(scope="session", autouse=True)
def offline_loggers():
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")


@pytest.fixture
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    """The config keys of real text, tokenized with an odd vocabulary of 301."""
    from pydoc_data.topics import topics

    from megatron.config import TokenizerConfig
    from megatron.data import write_token_file
    from megatron.tokenizer import build_tokenizer, train_byte_level_bpe

    folder = tmp_path_factory.mktemp("corpus")
    texts = [text[at : at + 1500] for text in topics.values() for at in range(0, len(text), 1500)]
    keys = {"tokenizer_type": "HFTokenizer", "vocab_file": str(folder / "tokenizer.json")}
    train_byte_level_bpe(texts, 301).save(keys["vocab_file"])
    tokenizer = build_tokenizer(TokenizerConfig(**keys))
    documents = [[*ids, tokenizer.eod] for ids in tokenizer.tokenize_batch(texts)]
    write_token_file(str(folder / "text"), documents, tokenizer.vocab_size)
    return keys | {"data_path": str(folder / "text"), "split": "90,5,5"}


@pytest.fixture
def tiny(corpus, tmp_path):
    """A whole config that trains in a moment."""
    return corpus | {
        "num_layers": 3,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "max_position_embeddings": 16,
        "make_vocab_size_divisible_by": 1,
        "optimizer": {"type": "Adam", "params": {"lr": 3e-3, "betas": [0.9, 0.95]}},
        "warmup": 0.1,
        "train_batch_size": 8,
        "train_micro_batch_size_per_gpu": 2,
        "train_iters": 10,
        "eval_interval": 5,
        "eval_iters": 1,
        "log_interval": 1,
        "log_dir": str(tmp_path / "logs"),
        "device": "cpu",
        "compile": False,
    }
