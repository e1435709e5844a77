"""These tests need torch-xla: `make test-xla` runs them. XLA starts only in child processes."""

import importlib.util
import os

import pytest

if importlib.util.find_spec("torch_xla") is None:
    collect_ignore_glob = ["test_*.py"]

# The graphs are tiny, so optimising their machine code would take most of the time.
_QUICK = "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"


@pytest.fixture(scope="session", autouse=True)
def cpu_device():
    os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1", XLA_FLAGS=_QUICK)


@pytest.fixture(scope="session")
def base(corpus):
    return corpus | {
        "num_layers": 2,
        "hidden_size": 32,
        "num_attention_heads": 4,
        "max_position_embeddings": 16,
        "make_vocab_size_divisible_by": 1,
        "pos_emb": "rotary",
        "optimizer": {"type": "Adam", "params": {"lr": 3e-3, "betas": [0.9, 0.95]}},
        "warmup": 0.1,
        "train_batch_size": 8,
        "train_micro_batch_size_per_gpu": 2,
        "train_iters": 20,
        "eval_interval": 4,
        "eval_iters": 1,
        "log_interval": 1,
        "compile": False,
    }
