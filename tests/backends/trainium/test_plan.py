"""`deepy plan` for Trainium, and the shipped configs."""

import re

import pytest
import torch

from megatron.commands.plan import print_plan
from megatron.config import Config, read_files
from megatron.diagnostics.shrunken_config import scaled_down
from megatron.errors import UserError
from megatron.planner import TRAINIUM
from megatron.planner.devices import device_in_use
from tests.support.harness import ROOT


def settings(*names):
    return read_files([ROOT / "configs" / f"{name}.yml" for name in names])


@pytest.mark.parametrize(("name", "ranks"), [("trn1", 128), ("trn2", 64)])
def test_the_shipped_layouts_fit(capsys, name, ranks):
    print_plan(settings("llama-8B", name), ranks, name, vocab_size=128256, top=1)
    own = capsys.readouterr().out.split("The config's own layout:")[1].split("The fastest")[0]
    assert "\nfits: " in own
    small = scaled_down(Config.from_settings(settings("llama-8B", name)), ranks)
    assert (small.model.num_layers, small.seq_length) == (2, 128)  # for `deepy verify --small`


def test_a_plan_for_trn1_holds_only_what_xla_and_its_chips_run(capsys, tmp_path):
    plan = tmp_path / "plan.yml"
    print_plan(settings("llama-8B"), 128, "trn1", top=100, output=str(plan))
    text = capsys.readouterr().out
    assert "does not run on 128 ranks: " in text and "zero_optimization at stage 3" in text
    rows = re.findall(r"^\d+ +\d+ +(\d+) +(\d+) ", text, re.MULTILINE)
    assert {("8", "1"), ("32", "1")} <= set(rows) <= {(str(n), "1") for n in (1, 2, 4, 8, 32)}
    planned = read_files([ROOT / "configs/llama-8B.yml", plan])
    parallel = Config.from_settings(planned).updated(device="xla").parallel
    assert parallel.zero_optimization.stage == 1


def test_on_a_trainium_host_a_plan_checks_the_layout_against_its_chips(on_host):
    on_host("trn2.48xlarge")
    eight = settings("llama-8B").updated({"model_parallel_size": 8}, "the test")
    with pytest.raises(UserError, match=r"model_parallel_size is 8, .* 1, 4, 16 or 64"):
        print_plan(eight, 64)


def test_an_automatic_micro_batch_is_fitted_to_one_core(on_host):
    on_host("trn1.32xlarge")
    assert device_in_use(torch.device("xla"), 32).memory_gib == TRAINIUM["trn1"].memory_gib == 16
