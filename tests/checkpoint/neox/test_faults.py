"""Missing, corrupt, hostile and foreign files end in a message that names them."""

import shutil
from pathlib import Path

import pytest
import torch

from megatron.checkpoint.neox.checkpoint import NeoxCheckpoint
from megatron.config import Settings
from megatron.errors import UserError
from megatron.mpu.sharding import whole
from megatron.training.run import plan_run
from tests.checkpoint.neox.writer import STEP, NeoxRun, save

LAST_PARTITION = "bf16_zero_pp_rank_1_mp_rank_03_optim_states.pt"


def read_all(tensors):
    for name, shape in tensors.shapes.items():
        tensors.read(name, whole(shape))


def edit(path, change):
    content = torch.load(path, weights_only=False)
    change(content)
    save(content, path)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-100])


def assert_only_resuming_is_refused(run, message):
    checkpoint = NeoxCheckpoint(run.folder)
    read_all(checkpoint.tensors(run.model))
    assert checkpoint.progress.counters.step == STEP and checkpoint.progress.optimizer_steps
    with pytest.raises(UserError, match=message):
        read_all(checkpoint.tensors_with_optimizer(run.model))


@pytest.fixture
def sharded(tmp_path):
    run = NeoxRun(tp=2, pp=2, dp=2, state="bf16", dtype=torch.bfloat16)
    run.write(tmp_path)
    return run


@pytest.mark.parametrize(("harm", "message"), [(Path.unlink, "missing"), (cut_short, "cut short")])
@pytest.mark.parametrize(
    "file", ["mp_rank_00", "layer_00-model_00", "layer_03-model_01", "layer_07-model_00"]
)
def test_a_harmed_file_is_named(sharded, harm, message, file):
    [path] = sharded.folder.glob(f"{file}*")
    harm(path)
    with pytest.raises(UserError, match=f"{path.name} is {message}"):
        read_all(NeoxCheckpoint(sharded.folder).tensors(sharded.model))


def test_a_wholly_missing_layer_is_named(sharded):
    for path in sharded.folder.glob("layer_07*"):
        path.unlink()
    with pytest.raises(UserError, match=r"layer_07-model_00\S+ is missing"):
        NeoxCheckpoint(sharded.folder)


def test_a_shard_of_another_shape_is_named(sharded):
    path = sharded.folder / "layer_03-model_01-model_states.pt"
    edit(path, lambda layer: layer.update({"mlp.linear2.weight": layer["mlp.linear2.weight"].T}))
    with pytest.raises(UserError, match=f"{path.name} is corrupt: mlp.linear2.weight has shape"):
        read_all(NeoxCheckpoint(sharded.folder).tensors(sharded.model))


def test_a_pickle_that_calls_a_function_is_refused(sharded, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return shutil.copytree, (str(sharded.folder / "configs"), str(tmp_path / "made"))

    edit(sharded.folder / "mp_rank_00_model_states.pt", lambda file: file.update(x=MakesFolder()))
    with pytest.raises(UserError, match=r"mp_rank_00\S+ is refused.*shutil.copytree"):
        NeoxCheckpoint(sharded.folder)
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(("harm", "message"), [(Path.unlink, "missing"), (cut_short, "cut short")])
@pytest.mark.parametrize("file", [LAST_PARTITION, "bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt"])
def test_a_harmed_optimizer_file_is_named(sharded, harm, message, file):
    harm(sharded.folder / file)
    assert_only_resuming_is_refused(sharded, f"{file} is {message}")


def _later_step(state):
    state["base_optimizer_state"]["param_groups"][0]["step"] += 1


def _other_masters(state):
    state["single_partition_of_fp32_groups"][0] *= 1.05


def _short_moment(state):
    moments = state["base_optimizer_state"]["state"][0]
    moments["exp_avg_sq"] = moments["exp_avg_sq"][1:]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (_later_step, "has seen 6 steps, and other files 5"),
        (_other_masters, "come from different saves"),
        (_short_moment, "exp_avg_sq does not have"),
    ],
)
def test_an_inconsistent_partition_is_named(sharded, change, message):
    edit(sharded.folder / LAST_PARTITION, lambda file: change(file["optimizer_state_dict"]))
    assert_only_resuming_is_refused(sharded, f"{LAST_PARTITION}.*{message}")


@pytest.mark.parametrize("stage", [0, 1])
def test_a_stage_without_its_state_is_named(tmp_path, stage):
    run = NeoxRun(pp=2, state="plain")
    path = run.write(tmp_path) / f"mp_rank_0{stage}_model_states.pt"
    edit(path, lambda file: file.update(optimizer=None))
    assert_only_resuming_is_refused(run, f"{path.name} is corrupt: optimizer")


def test_an_early_zero_format_is_refused_by_name(sharded):
    for path in sharded.folder.glob("bf16_*"):
        save({"optimizer_state_dict": {"local_sub_partitions_of_fp32_groups": []}}, path)
    assert_only_resuming_is_refused(sharded, "early ZeRO format")


@pytest.mark.parametrize(
    ("keys", "name"),
    [
        ({"optimizer": {"type": "Lion", "params": {"lr": 3e-3}}}, "lion"),
        ({"use_bnb_optimizer": True}, "adam8bit"),
    ],
)
def test_another_optimizer_is_refused_only_when_its_state_is_needed(tiny, tmp_path, keys, name):
    run = NeoxRun(keys, state="plain")
    values = tiny | run.keys | {"load": str(run.write(tmp_path))}

    def start(**changes):
        return plan_run(Settings().updated(values | changes, "the test"), 1).start

    with pytest.raises(UserError, match=f"state of {name}, and only Adam's.*no_load_optim"):
        start()
    assert start(no_load_optim=True).counters.step == STEP
    assert start(finetune=True).counters.step == 0


def test_zero_3_is_refused_by_name(tmp_path):
    save({}, tmp_path / "zero_pp_rank_0_mp_rank_00_model_states.pt")
    with pytest.raises(UserError, match="ZeRO 3"):
        NeoxCheckpoint(tmp_path)


@pytest.mark.parametrize(
    ("keys", "file", "name"),
    [
        ({"pos_emb": "rpe"}, "layer_04-model_00", "attention.rpe.weight"),
        (
            {"norm": "scalenorm", "use_qk_layernorm": True},
            "layer_02-model_01",
            "attention.qk_layernorm.g",
        ),
    ],
)
def test_copies_that_drifted_apart_are_refused(tmp_path, keys, file, name):
    folder = NeoxRun(keys, tp=2, pp=2).write(tmp_path)
    edit(folder / f"{file}-model_states.pt", lambda layer: layer[name].add_(1))
    with pytest.raises(UserError, match=f"{name} in .*{file}.* differs"):
        NeoxCheckpoint(folder)
