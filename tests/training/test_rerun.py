"""No run writes over another's logs or upload, and a rerun is the run that it continues."""

import json
import shutil
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from megatron.checkpoint import Manifest
from megatron.checkpoint.native.lock import FolderLock
from megatron.config.parsing.reader import with_assignments
from megatron.config.schema import SECTION_OF_KEY
from megatron.errors import UserError
from megatron.inference.loading import StoredModel
from megatron.training import rerun
from tests.support.checkpoints import attempts, named, plan, settings_of, steps_in
from tests.support.harness import column, read_metrics, run_ranks, run_script, write_config
from tests.support.train_command import both_ways, contents, give

RELEASED = Path(__file__).parents[1] / "checkpoint/format3"


@both_ways
def test_a_lost_mount_is_not_taken_for_a_new_run(small, tmp_path, way):
    values = small | {"s3_path": str(tmp_path / "upload")}
    give(values | {"exit_interval": 4})
    run_id = Manifest.read(tmp_path / "upload/global_step4").lineage.run_id
    shutil.rmtree(values["save"])
    before = contents(values["log_dir"]) | contents(values["s3_path"])

    status, said = give(values, way)
    assert status == 2 and "log_dir: " in said and "Mount the file system" in said
    status, said = give(values | {"log_dir": str(tmp_path / "new-logs")})
    assert status == 2 and "s3_path: " in said and "global_step4 is from a run" in said
    assert contents(values["log_dir"]) | contents(values["s3_path"]) == before
    assert not Path(values["save"]).exists()

    assert give(values | {"load": values["s3_path"]})[0] == 0
    assert [line["step"] for line in read_metrics(values["log_dir"])][:6] == [1, 2, 3, 4, 5, 6]
    assert Manifest.read(tmp_path / "upload/global_step6").lineage.run_id == run_id


@both_ways
def test_a_copied_config_or_a_branch_leaves_the_first_runs_log_alone(small, tmp_path, way):
    give(small)
    before = contents(small["log_dir"])
    copied = small | {"save": str(tmp_path / "other")}
    status, said = give(copied | {"load": small["save"], "iteration": 4}, way)
    assert status == 2 and "holds the log of another run" in said
    shutil.copytree(small["save"], tmp_path / "fork")
    (tmp_path / "fork/latest").write_text("global_step2")
    others = [copied, small | {"save": None}, small | {"save": str(tmp_path / "fork")}]
    for said in run_ranks(1, attempts, *others)[0]:
        assert said.startswith("error: log_dir: ")
    assert contents(small["log_dir"]) == before
    Path(small["save"]).rename(copied["save"])  # a run that has moved keeps its log
    assert give(copied)[0] == 0


def test_a_run_that_finished_without_save_keeps_its_log(small):
    values = small | {"save": None, "train_iters": 2}
    changed = values | {"weight_decay": 0.5}
    [said] = run_ranks(1, attempts, changed | {"exit_interval": 1}, values, values)
    assert "error" not in "".join(said)
    before = contents(values["log_dir"])
    for said in run_ranks(1, attempts, changed, changed | {"save": small["save"]})[0]:
        assert said.startswith("error: log_dir: ") and "weight_decay is 0.5, but 0.1 there" in said
    assert contents(values["log_dir"]) == before


def test_a_logs_owner_is_known_by_its_checkpoints(small, tmp_path):
    first = small | {"exit_interval": 2}
    give(first)
    record = Path(small["log_dir"], "run_identity.json")
    # As after a kill just behind the first save.
    record.write_text(json.dumps(json.loads(record.read_text()) | {"has_saved": False}))
    assert "holds the log of another run" in give(first | {"save": str(tmp_path / "other")})[1]
    moved = first | {"save": str(Path(small["save"]).rename(tmp_path / "moved"))}
    record.write_text(json.dumps(json.loads(record.read_text()) | {"has_saved": True}))
    successor = small | {"log_dir": str(tmp_path / "new-logs"), "exit_interval": 4}
    assert "error" not in "".join(run_ranks(1, attempts, successor, moved)[0])


@pytest.mark.parametrize("key", ["log_dir", "s3_path"])
def test_a_live_job_keeps_others_out_of_its_folders(small, tmp_path, monkeypatch, key):
    monkeypatch.setattr("megatron.checkpoint.native.lock.HEARTBEAT_SECONDS", 0.05)
    values = small | {"s3_path": str(tmp_path / "upload")}
    live = FolderLock(Path(values[key]))
    status, said = give(values)
    live.release()
    assert status == 2 and f"{key}: another job" in said
    assert [path.name for path in Path(values[key]).iterdir()] == [".lock"]


def test_chained_jobs_keep_working(small, tmp_path):
    together = small | {"log_dir": small["save"]}
    jobs = [
        together | {"save": None, "exit_interval": 1},
        together | {"exit_interval": 2},
        together | {"exit_interval": 4, "load": small["save"], "weight_decay": 0.5},
        small | {"weight_decay": 0.5, "precision": "bf16"},
        small | {"weight_decay": 0.5, "precision": "bf16", "log_interval": 3},
    ]
    [said] = run_ranks(1, attempts, *jobs)
    assert "error" not in "".join(said)
    assert column(read_metrics(small["save"]), "step") == [1, 2, 3, 4]
    assert [line["step"] for line in read_metrics(small["log_dir"]) if "loss" in line] == [5, 6]


def test_a_log_folder_of_the_last_release_belongs_to_its_run_once_that_has_saved(small):
    logs = Path(shutil.copytree(RELEASED / "run-logs", small["log_dir"]))
    console = logs / "host_stdout.txt"
    console.write_text("starting from scratch\nsaved elsewhere/global_step5\n")
    status, said = give(small)
    assert status == 2 and "another run, which has saved in elsewhere" in said
    console.write_text(console.read_text() + "starting from scratch\n")
    assert give(small)[0] == 0
    old_lines = (RELEASED / "run-logs/metrics.jsonl").read_text()
    assert (logs / "metrics.superseded.jsonl").read_text() == old_lines


def test_runs_that_share_tensorboard_dir_do_not_hide_each_others_steps(small, tmp_path):
    first = small | {"tensorboard_dir": str(tmp_path / "board")}
    second = named(first, tmp_path, "second")
    run_ranks(
        1, attempts, first | {"exit_interval": 4}, second | {"exit_interval": 2}, second, first
    )
    run_id = Manifest.read(tmp_path / "second/global_step6").lineage.run_id
    for folder in (tmp_path / "board", tmp_path / "board" / run_id):
        events = EventAccumulator(str(folder)).Reload().Scalars("train/lm_loss")
        assert [event.step for event in events] == [1, 2, 3, 4, 5, 6]


@both_ways
def test_a_finished_run_is_not_passed_off_as_another(small, tmp_path, way):
    give(small)
    changed = small | {"weight_decay": 0.5, "log_dir": str(tmp_path / "new-logs")}
    status, said = give(changed, way)
    assert status == 2 and "weight_decay is 0.5, but 0.1 there" in said
    assert not (tmp_path / "new-logs/metrics.jsonl").exists()
    for change in (
        {"precision": "bf16"},
        {"min_lr": 1e-4, "override_lr_scheduler": True},
        {"train_iters": 4, "use_checkpoint_lr_scheduler": True},
        {"finetune": True, "load": small["save"]},
    ):
        with pytest.raises(UserError, match=f"no step to train.*{next(iter(change))} is"):
            plan(small | change)
    plan(changed | {"train_iters": 8, "lr_decay_iters": 6})


def test_load_may_move_or_go_but_not_name_another_model(small, tmp_path):
    tuned = named(small, tmp_path, "tuned") | {"load": small["save"], "finetune": True}
    run_ranks(1, attempts, small, tuned | {"exit_interval": 2})
    copy = str(shutil.copytree(small["save"], tmp_path / "staged"))
    for load in (None, copy, tuned["save"], f"{small['save']}/"):
        assert plan(tuned | {"load": load}).start.counters.step == 2
    for load in (f"{copy}/global_step4", f"{tuned['save']}/global_step1", "org/model"):
        with pytest.raises(UserError, match=f"load is {load}, but the run .* started from"):
            plan(tuned | {"load": load})
    with pytest.raises(UserError, match="started from scratch"):
        plan(small | {"load": tuned["save"]})


def test_a_key_counts_unless_it_is_listed(small, monkeypatch):
    give(small | {"exit_interval": 2})
    with pytest.raises(UserError, match=r"init_method_std is 0\.5, but 0\.02 there"):
        plan(small | {"init_method_std": 0.5})
    plan(small | {"init_method_std": 0.5, "save": None, "load": small["save"]})
    listed = [*rerun.FREE_KEYS, *rerun.ADJUSTABLE_KEYS, *rerun.COMPARED_ELSEWHERE]
    assert set(listed) <= SECTION_OF_KEY.keys()
    monkeypatch.setattr(rerun, "ADJUSTABLE_KEYS", ())
    with pytest.raises(UserError, match=r"hidden_dropout is 0\.1, but 0\.0 there"):
        plan(small | {"hidden_dropout": 0.1})


def test_a_finished_run_of_the_last_release_is_unchanged(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(RELEASED, tmp_path / "run"))
    run = plan(json.loads(Path("config.json").read_text()))
    rerun.check_steps_are_left(run.source, run.config, train_iters=run.start.counters.step)
    with pytest.raises(UserError, match="weight_decay"):
        rerun.check_steps_are_left(run.source, run.config.updated(weight_decay=0), 5)


@both_ways
def test_a_resume_does_not_take_a_fresh_optimizer_unasked(small, way):
    values = small | {"no_save_optim": True}
    give(values | {"exit_interval": 2})
    status, said = give(values, way)
    assert status == 2 and "no_save_optim" in said and "no_load_optim: true" in said
    [said] = run_ranks(1, attempts, values | {"no_load_optim": True}, values)
    assert "at step 2, with a fresh optimizer" in said[0] and "error" not in said[1]


@both_ways
def test_a_warm_up_that_has_ended_stays_ended(small, way):
    values = small | {"warmup": 0.5, "lr_decay_style": "constant"}
    give(values)
    longer = values | {"train_iters": 18, "override_lr_scheduler": True, "exit_interval": 10}
    assert give(longer, way)[0] == 0
    assert column(read_metrics(values["log_dir"]), "lr")[2:] == [3e-3] * 8
    assert plan(longer | {"override_lr_scheduler": False}).start.schedule.warmup_iters == 3
    assert plan(longer | {"warmup": 1}).start.schedule.warmup_iters == 18


@pytest.fixture
def branch(small, tmp_path):
    values = named(small, tmp_path, "branch") | {"load": small["save"], "iteration": 2}
    run_ranks(1, attempts, small, values)
    return values


def test_a_branchs_config_means_the_branch(branch, tmp_path):
    def found(*assignments, **changes):
        stored = StoredModel.find(with_assignments(settings_of(branch | changes), assignments))
        return str(Path(stored.checkpoint.location).relative_to(tmp_path))

    assert found() == found("load=null") == "branch/global_step6"
    assert found("iteration=4") == found("load=null", "iteration=4") == "branch/global_step4"
    assert found(f"load={branch['load']}") == found(save=None) == "save/global_step2"
    assert found(load=f"{branch['load']}/global_step4", iteration=None) == "save/global_step4"


@pytest.mark.slow
def test_generate_and_export_find_the_same_weights(branch, tmp_path):
    exportable = {"pos_emb": "rotary", "no_weight_tying": True}
    parent = named(branch, tmp_path, "parent") | exportable | {"load": None, "iteration": None}
    child = named(branch, tmp_path, "child") | exportable | {"load": parent["save"]}
    run_ranks(1, attempts, parent, child)
    config = write_config(tmp_path / "child.yml", child | {"maximum_tokens": 2, "num_samples": 1})
    for command in (
        ["generate", config, "--set", "text_gen_type=unconditional"],
        ["export", "--config_file", config, "--output_dir", "exported"],
    ):
        result = run_script("deepy.py", *command, cwd=tmp_path)
        assert result.returncode == 0, result.stderr
        assert f"{child['save']}/global_step6" in result.stdout


@both_ways
def test_rotation_deletes_only_the_files_that_it_wrote(small, way):
    values, root = small | {"keep_last_n_checkpoints": 1}, Path(small["save"])
    give(values | {"exit_interval": 2})
    (root / "global_step2/export").mkdir()
    for name in ("NOTES.txt", "config.json", "export/model.safetensors", "tokenizer/README"):
        (root / "global_step2" / name).write_text(name)
    status, said = give(values, way)
    assert status == 0 and "except for NOTES.txt, config.json, export, tokenizer/README" in said
    assert len(contents(root / "global_step2")) == 4
    with pytest.raises(UserError, match="Its steps are: 6"):
        plan(values | {"save": None, "load": str(root), "iteration": 2})
    shutil.rmtree(root / "global_step2")
    give(values)
    assert steps_in(root) == {"6"}
