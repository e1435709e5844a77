"""`deepy sweep`, with real runs."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from megatron.config import Config, read_files
from megatron.sweep.folder import SweepFolder
from megatron.sweep.search import Search
from tests.launch.cluster import wait_until
from tests.launch.conftest import cluster, launcher, running, slurm
from tests.launch.running import through
from tests.support.harness import ROOT, column, read_metrics, run_script, train, write_config
from tests.sweep.records import recorded, sweep
from tests.tasks.preferences.helpers import data_keys

pytestmark = pytest.mark.usefixtures("in_scratch_folder")
__all__ = ["cluster", "launcher", "running", "slurm"]
FAULTS = """
import os, time
from megatron.config.callbacks import CallbackSpec
from megatron.config.registry import register

@register("fault")
class Fault(CallbackSpec):
    kind_of: str = "none"
    api_key: str = ""

    def build(self):
        from megatron.training.callbacks import Callback

        class Acting(Callback):
            def after_step(_, trainer):
                if trainer.step != 6 or os.path.exists("mended"):
                    return
                if self.kind_of == "raise":
                    raise NameError("a bug")
                if self.kind_of == "hold":
                    trainer.saver.poll(True, 0, ())
                    open("held", "w").close()
                    while os.path.exists("held"):
                        time.sleep(0.05)
                if self.kind_of == "hang":
                    open("mended", "w").close()
                    time.sleep(600)
        return Acting()
"""


@pytest.fixture
def config(tiny):
    Path("faults.py").write_text(FAULTS)
    keys = {"plugins": ["faults.py"], "callbacks": [{"type": "fault", "api_key": "hunter2"}]}
    write_config(Path("a.yml"), tiny | keys | {"num_layers": 1})
    return "a.yml"


def results():
    return json.loads(Path("sweep/results.json").read_text())["results"]


def losses(name):
    return column(read_metrics(f"sweep/{name}/logs"), "loss")


def stamps():
    return {path: path.stat().st_mtime_ns for path in Path("sweep").glob("*/logs/metrics.jsonl")}


def start(*words):
    command = [sys.executable, ROOT / "deepy.py", "sweep", *words]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_a_sweep_outlives_bad_runs_carries_on_and_refuses_another(config, tiny, capfd):
    Path("runs.txt").write_text(
        "lr=3e-3\nlr=1e-2 model_parallel_size=2\nlr=1e9\nlr=2e-2 callbacks.0.kind_of=raise\n"
    )
    words = [config, "--list", "runs.txt", "--set", "on_failure=touch alerted"]
    status, said = sweep(capfd, *words)
    assert status == 1, said
    statuses = [(each["values"]["lr"], each["status"]) for each in results()]
    assert statuses == [(1e-2, "finished"), (3e-3, "finished"), (1e9, "diverged"), (2e-2, "failed")]
    assert "failed: NameError: a bug" in said and Path("alerted").exists()
    alone = train(tiny | {"num_layers": 1})
    assert losses("lr=0.003") == pytest.approx(column(alone, "loss"), rel=1e-5)
    assert results()[1]["mean"] == pytest.approx(column(alone, "valid_loss")[-1], rel=1e-5)
    written = filter(Path.is_file, Path("sweep").rglob("*"))
    assert not any(b"hunter2" in path.read_bytes() for path in written)

    before = stamps()
    status, said = sweep(capfd, *words, "train_iters=11")
    assert status == 2 and "another sweep (train_iters is 11, but 10 there)" in said
    Path("mended").touch()
    assert sweep(capfd, *words)[0] == 0
    assert [path.parts[1] for path, time in stamps().items() if before[path] != time] == [
        "callbacks.0.kind_of=raise,lr=0.02"
    ]
    best = sweep(capfd, config, "sweep/best.yml", "--seeds", "1", "--dry-run")
    assert best[0] == 0 and "lr: 0.02" in Path("sweep/best.yml").read_text()

    Path("sweep/lr=0.01,model_parallel_size=2/mine.txt").touch()
    assert sweep(capfd, config, "--over", "lr=0.003", "--overwrite")[0] == 0
    assert stamps().items() < before.items() and len(stamps()) == 1
    assert Path("sweep/lr=0.01,model_parallel_size=2/mine.txt").exists()

    before = stamps()
    for flags in (["--dry-run"], []):
        status, said = sweep(capfd, config, "--over", "lr=0.003", "--seeds", "2", *flags)
        assert status == 0 and f"1 of 2 runs are left to train, {results()[0]['flops']:.2e}" in said
    assert stamps().items() > before.items()
    assert list(results()[0]["runs"]) == ["lr=0.003", "lr=0.003,seed=1235"]
    assert "update_size" not in Path("sweep/lr=0.003/logs/metrics.jsonl").read_text()


def test_the_best_batch_comes_with_its_split_but_not_with_a_shortened_run(config, capfd):
    given = ["train_micro_batch_size_per_gpu=auto", "train_iters=2"]
    status, said = sweep(capfd, config, "--over", "train_batch_size=2", "--set", *given)
    assert status == 0, said
    training = Config.from_settings(read_files([config, "sweep/best.yml"])).training
    assert training.batching(1).size == 2
    assert training.train_iters == read_files([config]).values["train_iters"] != 2


def test_a_teacher_and_files_of_the_users_are_never_replaced(config, tiny, capfd):
    Path("logs").mkdir()
    Path("logs/run_config.json").write_text("{}")
    Path("sweep").mkdir()
    Path("sweep/sweep.json").write_text('{"method": "grid"}')
    status, said = sweep(capfd, config, "--seeds", "1", "--overwrite")
    assert status == 2 and "not the record of a sweep" in said

    Path("sweep/sweep.json").unlink()
    recorded([{"lr": 1}])
    teacher = "sweep/lr=1/checkpoints"
    train(tiny | {"train_iters": 1, "save": teacher, "log_dir": "logs"})
    assert Path("logs/run_config.json").read_text() == "{}"
    words = ["--seeds", "1", "--overwrite", "--set", "task=distill", f"teacher={teacher}"]
    status, said = sweep(capfd, config, *words)
    assert status == 2 and "holds an input" in said and Path(teacher).exists()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "nothing to sweep"),
        ("--over hiden_size=8,16", "Did you mean hidden_size?"),
        ("--over hidden_size=32,30", "in the run hidden_size=30:"),
        ("--over data_path=absent", "absent"),
        ("--over lr=1,2 min_lr=0", "lr has 2, min_lr has 1"),
        ("--over lr=1,2 --over optimizer.params.lr=3", "lr is swept twice"),
        ("--over seed=1,2 --seeds 2", "seed is swept twice"),
        ("--over train_iters=1,000", "commas part the values"),
        ("--over save=a,b", "Use --output"),
        ("--over callbacks.0.api_key=a,b", "may hold a secret"),
        ("--over callbacks=[{type:\tfault,api_key:\tb}]", "may hold a secret"),
        ("--over train_batch_size=8,16", "--set valid_tokens=256"),
        ("--seeds 2 --set eval_iters=0", "--metric loss"),
        ("--seeds 2 --set num_nodes=2", "pass --slurm"),
        ("--seeds 2 --predict num_layers=0", "num_layers is 0"),
        ("--seeds 2 --output .", "holds files, and no sweep"),
        ("--seeds 2 --output a.yml", "cannot write"),
        ("--search lr=1e-2..1e-4", "the range must rise"),
        ("--search lr=1e-5..1e-2 --set min_lr=1e-4", "exceeds the peak rate"),
        ("--list absent", "cannot read absent"),
    ],
)
def test_bad_input_is_refused_before_any_run(config, capfd, words, message):
    status, said = sweep(capfd, config, *words.split(" ") * bool(words))
    assert (status, message in said) == (2, True), said
    assert not list(Path().rglob("logs"))


def test_a_task_is_validated_on_all_its_examples_whatever_the_batch(config, capfd):
    keys = data_keys("dpo", Path()) | {"data_path": None, "train_micro_batch_size_per_gpu": 1}
    write_config(Path("dpo.yml"), {"overrides": keys})
    status, said = sweep(capfd, config, "dpo.yml", "--over", "train_batch_size=2,4")
    assert status == 0, said


def test_a_search_closes_in_on_the_best_value_and_repeats_itself():
    def searched():
        search, tried = Search(["lr=1e-6..1", "num_layers=1..4", "norm=a,b"], 30), []
        while len(tried) < 30:
            point = search.draw(tried)
            assert search.drawn_part(point | {"seed": "1"}) == point
            rate = float(point["lr"])
            tried.append((point, max(rate / 1e-2, 1e-2 / rate) if rate < 0.5 else float("inf")))
        return tried

    tried = searched()
    assert tried == searched()
    assert sum(score < 10 for _, score in tried[-15:]) >= 9  # at random, 5 would be
    assert {point["num_layers"] for point, _ in tried} <= {"1", "2", "3", "4"}


@pytest.mark.slow
def test_a_search_runs_at_each_point_of_the_grid_and_can_be_extended(config, capfd):
    words = [config, "--over", "hidden_size=8,16", "--search", "lr=1e-3..1e-1"]
    assert sweep(capfd, *words, "--trials", "2", "--no-stop-early")[0] == 0
    before = stamps()
    assert sweep(capfd, *words, "--trials", "3", "--seeds", "2", "--no-stop-early")[0] == 0
    assert stamps().items() > before.items()
    assert sorted(each["values"]["hidden_size"] for each in results()) == [8] * 3 + [16] * 3
    assert all(len(each["runs"]) == 2 and each["deviation"] for each in results())


@pytest.mark.slow
def test_a_sweep_that_is_killed_or_stopped_ends_as_an_unbroken_one(config, tiny):
    words = [config, "--over", "lr=3e-3", "callbacks.0.kind_of=hold", "--seeds", "2", "--jobs", "1"]
    words += ["--set", "save=unused", "checkpoint_factor=4"]
    first = start(*words)
    wait_until(Path("held").exists)
    second = start(*words)
    assert "another job is writing" in second.communicate()[0]
    children = psutil.Process(first.pid).children(recursive=True)
    first.kill()
    first.communicate()
    wait_until(lambda: all(not p.is_running() or p.status() == "zombie" for p in children), 20)
    Path("held").unlink()

    again = start(*words)
    wait_until(Path("held").exists)
    again.send_signal(signal.SIGTERM)
    Path("mended").touch()
    with pytest.raises(subprocess.TimeoutExpired):
        again.wait(1)
    Path("held").unlink()
    assert "The same command carries on" in again.communicate()[0]
    assert again.returncode == 128 + signal.SIGTERM
    assert [each["status"] for each in results()] == ["unfinished"]

    assert run_script("deepy.py", "sweep", *words).returncode == 0
    name = "callbacks.0.kind_of=hold,lr=0.003,seed=1234"
    assert losses(name) == pytest.approx(column(train(tiny | {"num_layers": 1}), "loss"), rel=1e-5)
    events = Path("sweep", name, "logs/events.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in events] == [4, 6]


@pytest.mark.slow
def test_a_hung_run_is_restarted(config, capfd):
    words = ["--over", "callbacks.0.kind_of=hang", "--set", "save=a", "hang_timeout=2"]
    assert sweep(capfd, config, *words)[0] == 0
    assert "hang_timeout" in Path("sweep/callbacks.0.kind_of=hang/logs/rank0.log").read_text()


@pytest.mark.slow
def test_runs_of_other_rates_compile_nothing(config, monkeypatch):
    def compiled():
        return {path for path in Path("cache").rglob("*") if path.suffix in (".so", ".py")}

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(Path("cache").absolute()))
    words = ["deepy.py", "sweep", config, "--set", "compile=true", "--over"]
    assert run_script(*words, "lr=1e-3").returncode == 0
    first = compiled()
    assert run_script(*words, "lr=1e-3,2e-3,4e-3", "--no-stop-early").returncode == 0
    assert first == compiled() != set()


@pytest.mark.slow
@through("slurm")
def test_a_slurm_array_outlives_the_command_and_a_changed_config(running, config, tiny):
    folder = "it's 100%A"
    words = ["sweep", config, "--over", "lr=3e-3,1e9", "callbacks.0.kind_of=hold,none"]
    words += ["--output", folder, "--slurm=--time=20 --hold", "--jobs", "1"]
    first = running.start(words, env={"OMP_NUM_THREADS": "1"})
    wait_until(lambda: "submitted Slurm job" in first.stdout.readline() or first.poll())
    [job] = SweepFolder.read(Path(folder)).record.slurm_jobs
    running.kill("head", "sweep")
    running.end(first)
    text = Path(config).read_text()
    Path(config).write_text("not a config")
    assert "hunter2" not in running.cluster.shell("head", f"scontrol write batch_script {job} -")
    running.cluster.shell("head", f"scontrol release {job}")
    wait_until(Path("held").exists)
    Path(config).write_text(text)
    status, _, errors = running.end(running.start([*words, "--seeds", "2", "--overwrite"]))
    assert (status, f"scancel {job}" in errors) == (2, True), errors

    again = running.start(words)
    Path("held").unlink()
    status, said, errors = running.end(again)
    assert status == 0 and "submitted" not in said, said + errors
    found = json.loads(Path(folder, "results.json").read_text())["results"]
    assert [each["status"] for each in found] == ["finished", "diverged"]
    expected = column(train(tiny | {"num_layers": 1}), "valid_loss")[-1]
    assert found[0]["mean"] == pytest.approx(expected, rel=1e-5)
    assert len(list(Path(folder, "slurm").glob(f"{job}_*.out"))) == 2
