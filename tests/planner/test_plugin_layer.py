"""Planning a model whose mixer is a plugin that states only its FLOPs."""

import re

import pytest

from megatron.config import Config
from megatron.config.model import MixerSpec
from megatron.planner import GPUS, Search
from tests.planner.helpers import MODEL, estimated_and_held
from tests.support.harness import ROOT, run_script, write_config

HYBRID = MODEL | {
    "plugins": [str(ROOT / "examples/conv_mixer.py")],
    "mixer": ["conv", "attention"],
}


def test_the_command_lists_only_layouts_that_the_plugin_supports(tmp_path):
    long = {"hidden_size": 1024, "max_position_embeddings": 8192, "device": None}
    config = write_config(tmp_path / "model.json", HYBRID | long)
    options = ["--world-size", 4, "--device", "h100", "--vocab-size", 128, "--top", 20]
    result = run_script("deepy.py", "plan", config, *options, cwd=tmp_path)
    rows = re.findall(r"^\d+ +\d+ +(\d+) +(\d+) ", result.stdout, re.MULTILINE)
    assert set(rows) == {("1", "1"), ("2", "1"), ("4", "1")}, result.stderr  # tensor, context


def test_tensor_parallelism_is_tried_without_sequence_parallelism(monkeypatch):
    config = Config.from_values(HYBRID)
    monkeypatch.setattr(MixerSpec.registry["conv"], "supports", frozenset({"tensor"}))
    choices = Search(config, 128, 8, 2, GPUS["h100"]).ranked(5)
    found = {(keys["model_parallel_size"], keys["sequence_parallel"]) for keys, _ in choices}
    assert found == {(1, False), (2, False)}


def test_the_default_memory_is_near_what_a_rank_holds():
    estimated, held = estimated_and_held(HYBRID)
    assert estimated == pytest.approx(held, rel=0.2)
