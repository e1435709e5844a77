"""`deepy verify`."""

import io
import re
from contextlib import ExitStack, redirect_stdout
from unittest import mock

import pytest
import torch.distributed as dist

from megatron.config import Config, Settings, read_files
from megatron.diagnostics.shrunken_config import scaled_down
from megatron.diagnostics.verification import verify
from megatron.engines import torch_engine
from megatron.errors import UserError
from megatron.model import count_parameters
from megatron.mpu import Axis, tensor_parallel
from tests.support.harness import ROOT, run_ranks, run_script, write_config
from tests.support.probes import LLAMA, PYTHIA, layout

MOE = {"moe_num_experts": 4, "moe_top_k": 2, "moe_expert_width": 16, "expert_parallel_size": 2}


def _all_reduce_of_tensor_gradients():
    return mock.patch.object(tensor_parallel._Enter, "backward", lambda _, grad: (grad, None))


def _all_reduce_of_shared_weights():
    return mock.patch.object(torch_engine, "all_reduce_copies", lambda _: None)


def _all_reduce_of_the_norm():
    real = Axis.sum_

    def sum_(axis, tensor):
        return tensor if axis.group is dist.group.WORLD else real(axis, tensor)

    return mock.patch.object(Axis, "sum_", sum_)


def _all_gather_after_the_update():
    return mock.patch.object(torch_engine.ResidentZero, "after_update", lambda _: None)


def _verify_each(cases):
    outputs = []
    for values, removed in cases:
        with ExitStack() as stack, redirect_stdout(io.StringIO()) as output:
            if removed:
                stack.enter_context(removed())
            try:
                verify(Settings().updated(values, "the test"), steps=2)
            except UserError as error:
                print("error:", error)
        outputs.append(output.getvalue())
    return outputs


def test_sound_layouts_pass_and_removed_collectives_are_caught(tiny, tmp_path):
    tiny |= {"save": str(tmp_path / "save"), "attention_dropout": 0.1, "hidden_dropout": 0.1}
    tensor, data = layout(tensor=2, sequence=True), layout(data=2, zero=1)
    overflowing = {"fp16": {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}}
    sound = [
        tensor | LLAMA,
        layout(pipe=2) | {"optimizer": {"type": "Adam8bit"}, "data_path": None},
        layout(data=2, zero=3) | PYTHIA | {"precision": "bf16"},
        data | overflowing,
        data | MOE,
    ]
    faulty = [
        (layout(tensor=2), _all_reduce_of_tensor_gradients, r"is \S*norm\S*: its gradient is off"),
        (tensor, _all_reduce_of_shared_weights, r"is \S*norm\S*: its ranks' gradients differ"),
        (layout(pipe=2), _all_reduce_of_shared_weights, r"is embedding\.word_embeddings\.weight"),
        (data, _all_reduce_of_the_norm, "the gradients agree, but the"),
        (data, _all_gather_after_the_update, r"\n2 .*the first parameter that differs"),
    ]
    cases = [(tiny | keys, None) for keys in sound] + [(tiny | k, cut) for k, cut, _ in faulty]
    outputs, silent = run_ranks(2, _verify_each, cases)
    assert set(silent) == {""}
    for output in outputs[: len(sound)]:
        assert len(re.findall(r"^\d+ +\d\.\d+ +\d\.\d+ ", output, re.MULTILINE)) == 2
        assert output.endswith("the layout matches one process\n")
    assert "\n1  " not in outputs[3]
    for output, (*_, pattern) in zip(outputs[len(sound) :], faulty, strict=True):
        assert re.search(pattern, output, re.DOTALL)
        assert "error: the layout does not match one process" in output
    assert list(tmp_path.iterdir()) == []


def test_scaling_down_keeps_the_layout_and_every_kind_of_layer():
    pattern = [[["global"] * 4 + ["local"], "all"]]
    large = Config.from_settings(read_files([ROOT / "configs/llama-70B.yml"]))
    large = large.updated(model_parallel_size=8, pipe_parallel_size=4)
    for changes, layers in [({}, 4), ({"attention_config": pattern}, 5)]:
        small = scaled_down(large.updated(**changes), 64)
        assert small.parallel == large.parallel
        assert (small.model.num_layers, small.model.kv_heads, small.seq_length) == (layers, 8, 128)
        assert small.model.is_sparse == bool(changes)
        assert count_parameters(small, 1024) < 50e6
        assert small.training.batching(2).size <= 32


@pytest.mark.slow
def test_the_command_on_a_config_that_is_too_large_to_run(tiny, tmp_path):
    huge = {"num_layers": 96, "hidden_size": 16384, "max_position_embeddings": 1024}
    config = write_config(tmp_path / "a.yml", tiny | huge | layout(tensor=2, precision="bf16"))
    result = run_script("deepy.py", "verify", config, "--small", "--fp32", "--steps", 1)
    assert (result.returncode, result.stderr) == (0, "")
    assert "2 layers, hidden size 64" in result.stdout
    assert result.stdout.endswith("tolerance 1e-04\nthe layout matches one process\n")
