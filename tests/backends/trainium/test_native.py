"""`device: neuron`, on a fake of torch-neuronx that computes on the CPU."""

import os
import sys
from pathlib import Path

import pytest
import torch

from megatron.backends import select_backend
from megatron.config import Settings
from megatron.diagnostics import doctor
from megatron.model.dropout import dropout
from megatron.runtime.trainium import host
from megatron.training import loop
from tests.backends.trainium.stand_in import FAKES, environment, make_host, notes
from tests.support.harness import column, read_metrics, run_ranks, run_script, train, write_config


@pytest.fixture
def trn2(tmp_path):
    return make_host(tmp_path / "host", "trn2.3xlarge", chips=1)


def _train_on(root, values, variables):
    host.ROOT = root
    sys.path.insert(0, str(FAKES / "neuron"))
    os.environ.update(variables)
    loop.train(Settings().updated(values, "the test"))


def train_on(root, ranks, values, **variables):
    there = {"device": "auto", "log_dir": str(root / "logs")}
    run_ranks(ranks, _train_on, root, values | there, variables)
    return root / "logs"


def assert_same_run(actual, expected):
    for key in ("loss", "grad_norm", "valid_loss"):
        assert column(actual, key) == pytest.approx(column(expected, key), abs=1e-4)


def test_four_cores_give_the_cpus_run_and_make_every_group(tiny, trn2):
    values = tiny | {"gradient_clipping": 0.05, "hidden_dropout": 0.1, "compile_cache": "cache"}
    split = {"model_parallel_size": 2, "sequence_parallel": True, "zero_optimization": {"stage": 3}}
    assert_same_run(read_metrics(train_on(trn2, 4, values | split)), train(values))
    for rank in range(4):
        groups = notes(trn2, rank, "group")
        assert all(group in groups for group in ([0, 1], [2, 3], [0, 2], [1, 3]))
        [variables] = notes(trn2, rank, "variables")
        assert variables["TORCH_NEURONX_NEFF_CACHE_DIR"] == str(Path("cache/neff").absolute())


def test_compiled_blocks_hold_only_what_awss_compiler_lowers(tiny, trn2):
    values = tiny | {"num_layers": 1, "sliding_window_width": 5, "eval_iters": 0, "train_iters": 3}
    assert_same_run(read_metrics(train_on(trn2, 1, values | {"compile": None})), train(values))
    assert len(notes(trn2, 0, "lowered")) >= 2  # forward and backward


def test_a_dummy_run_meets_every_length_and_leaves_the_real_one_alone(tiny, trn2):
    schedule = {"total_curriculum_step": 6, "difficulty_step": 4}
    lengths = {
        "enabled": True,
        "min_difficulty": 4,
        "max_difficulty": 16,
        "schedule_config": schedule,
    }
    values = tiny | {"curriculum_learning": lengths, "save": str(trn2 / "save")}
    values |= {"checkpoint_factor": 1, "checkpoint_validation_with_forward_pass": True}
    train(values | {"exit_interval": 1})

    def files():
        return {path: path.read_bytes() for path in trn2.glob("save/**/*") if path.is_file()}

    saved = files()
    shapes = run_ranks(1, _shapes_of_a_dummy_run, trn2, values | {"log_dir": str(trn2 / "logs")})[0]
    assert list(dict.fromkeys(shapes)) == [
        ("train", 8),
        ("train", 12),
        ("train", 16),
        ("valid", 16),
    ]
    assert files() == saved
    assert not (trn2 / "logs").exists()


def _shapes_of_a_dummy_run(root, values):
    """Every loss is NaN, as a dummy may be."""
    from megatron.model import Transformer

    shapes, begin = [], Transformer.begin

    def noting(self, *arguments):
        x, context = begin(self, *arguments)
        shapes.append(("train" if self.training else "valid", context.tokens.shape[-1]))
        for weight in self.parameters():
            weight.data.fill_(torch.nan)
        return x, context

    Transformer.begin = noting
    _train_on(root, values | {"device": "neuron"}, {"TORCH_NEURONX_COMPILE_ONLY": "1"})
    return shapes


def test_dropout_keeps_its_mask_where_int64_is_computed_as_int32():
    keys, x = torch.randint(2**32, (256, 2), generator=torch.manual_seed(0)), torch.ones(256, 64)
    arange = torch.arange
    expected = dropout(x, keys, 0, 0.25)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "arange", lambda *a, **k: arange(*a, **k, dtype=torch.int32))
        assert torch.equal(dropout(x, keys.int(), 0, 0.25), expected)
    assert (expected == 0).float().mean() == pytest.approx(0.25, abs=0.02)


@pytest.mark.slow
def test_the_command_finds_the_cores_and_starts_awss_process_group(tiny, trn2, tmp_path):
    expected = train(tiny)
    values = tiny | {"device": "auto", "log_dir": str(trn2 / "logs")}
    config = write_config(tmp_path / "run.yml", values)
    variables = environment(trn2, "neuron") | {"NEURON_RT_VISIBLE_CORES": "2-3"}
    result = run_script("deepy.py", "train.py", config, env=variables)
    assert result.returncode == 0, result.stderr
    assert_same_run(read_metrics(trn2 / "logs"), expected)
    assert [set(notes(trn2, rank, "core")) for rank in range(2)] == [{"2"}, {"3"}]


def _facts_on(root):
    host.ROOT = root
    sys.path.insert(0, str(FAKES / "neuron"))
    return doctor._facts(select_backend("auto"))


def test_the_doctor_names_the_cores(trn2):
    [facts] = run_ranks(1, _facts_on, trn2)
    assert facts["devices"] == "trn2.3xlarge, 4 cores of 24 GiB, with EFA; device: neuron"
    assert facts["compiler"].startswith("installed")
