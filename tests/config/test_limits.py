"""What XLA cannot run is refused by name, before anything imports torch-xla."""

import re

import pytest
import torch

from megatron.config import Config, Settings
from megatron.config.parsing.reader import with_assignments
from megatron.engines import ShardedModel
from megatron.errors import UserError
from megatron.mpu import Mesh

MODEL = {
    "num_layers": 4,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "max_position_embeddings": 16,
}
CURRICULUM = {
    "enabled": True,
    "min_difficulty": 8,
    "max_difficulty": 16,
    "schedule_type": "fixed_linear",
    "schedule_config": {"total_curriculum_step": 10, "difficulty_step": 8},
}
REFUSED = {
    "engine: deepspeed": {"engine": "deepspeed", "zero_optimization": {"stage": 1}},
    "zero_optimization at stage 2": {"zero_optimization": {"stage": 2}},
    "zero_optimization at stage 3": {"zero_optimization": {"stage": 3}},
    "the offload": {"zero_optimization": {"stage": 1, "cpu_offload": True}},
    "fp16": {"precision": "fp16"},
    "FP8": {"precision": "fp8"},
    "optimizer.type muon": {"optimizer": {"type": "Muon"}},
    "optimizer.type adam8bit": {"use_bnb_optimizer": True},
    "context_parallel_size": {"context_parallel_size": 2},
    "pipeline_schedule zbv": {"pipe_parallel_size": 2, "pipeline_schedule": "zbv"},
    "selective_recompute": {"selective_recompute": True},
    "checkpoint_in_cpu": {"checkpoint_in_cpu": True},
    "cuda_graphs": {"cuda_graphs": True},
    "moe_num_experts": {"moe_num_experts": 2},
    "curriculum_learning": {"curriculum_learning": CURRICULUM},
    "eval_tasks": {"eval_tasks": ["piqa"]},
    "task: embedding": {"task": "embedding"},
}


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_when_xla_is_named_and_when_it_is_found(name):
    found = Config.from_values(MODEL | REFUSED[name])
    with pytest.raises(UserError, match=f"device: xla does not work with {name}"):
        found.updated(device="xla")
    with pytest.raises(UserError, match=name):
        ShardedModel(found, 64, Mesh(), torch.device("xla"), training=True)


def test_generation_is_sent_to_another_device():
    with pytest.raises(UserError, match="--set device=cpu"):
        ShardedModel(Config.from_values(MODEL), 64, Mesh(), torch.device("xla"), training=False)


@pytest.mark.parametrize("more", [{}, {"precision": "fp16"}, {"communication_data_type": "fp16"}])
def test_the_override_for_an_fp16_block_gives_bf16(more):
    values = MODEL | {"device": "xla", "fp16": {"enabled": True, "loss_scale": 0}} | more
    with pytest.raises(UserError) as refusal:
        Config.from_values(values)
    assignments = re.search(r"--set ([^)]+)", str(refusal.value))[1].split()
    settings = with_assignments(Settings().updated(values, "the test"), assignments)
    assert Config.from_settings(settings).precision.compute == "bf16"


def test_the_engine_takes_the_device_along():
    assert Config.from_values(MODEL | {"engine": "XLA"}).parallel.device == "xla"
    with pytest.raises(UserError, match="engine: xla does not work with device: cuda"):
        Config.from_values(MODEL | {"engine": "xla", "device": "cuda"})
