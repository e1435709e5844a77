import json
import re
import sys
from pathlib import Path

import pytest

from megatron.config import InferenceConfig
from megatron.errors import UserError
from megatron.inference.evaluation import Tasks, evaluate, metrics_of
from megatron.inference.loading import StoredModel
from megatron.launch.commands import COMMANDS
from tests.inference.helpers import settings
from tests.support import harness


def read_results(folder):
    (path,) = folder.glob("*eval_results_*.json")
    return path, json.loads(path.read_text())


def without_errors(metrics):
    return {name: value for name, value in metrics.items() if "_stderr" not in name}


def _evaluate_without_transformers(values):
    evaluate(settings(values))
    assert "transformers" not in sys.modules


def test_the_results_file(trained, tasks, tmp_path):
    values = {
        "eval_tasks": ["local_choice", "local_perplexity"],
        "eval_results_prefix": str(tmp_path / "mine"),
        "eval_num_fewshot": 1,
        "eval_limit": 4,
        "wandb_host": "https://user:secret@wandb.invalid",
        "comet_others": {"token": "secret"},
    }
    harness.run_ranks(1, _evaluate_without_transformers, trained | tasks | values)
    path, results = read_results(tmp_path)
    assert re.fullmatch(r"mine_eval_results_\d\d-\d\d-\d{4}(-\d\d){3}\.json", path.name)
    assert "secret" not in path.read_text()
    assert results["config"]["model"].endswith("global_step300")
    assert results["config"]["model_args"]["hidden_size"] == 32
    assert results["n-shot"] == {"local_choice": 1, "local_perplexity": 0}
    assert results["n-samples"]["local_choice"] == {"original": 9, "effective": 4}
    accuracy = results["results"]["local_choice"]["acc,none"]
    assert results["metrics"]["eval/local_choice_acc"] == accuracy


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    result = harness.run_script(
        "tools/ckpts/convert_neox_to_hf.py",
        *("--input_dir", Path(trained["save"], "global_step300"), "--output_dir", folder),
    )
    assert result.returncode == 0, result.stderr
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    "values",
    [{}, {"eval_num_fewshot": 2, "model_parallel_size": 2, "inference_batch_size": 3}],
    ids=["zero-shot", "few-shot"],
)
def test_eval_py_gives_the_scores_of_lm_evals_own_backend(
    trained, tasks, exported, tmp_path, values
):
    config = harness.write_config(tmp_path / "a.yml", trained | tasks | values)
    result = harness.run_script("deepy.py", "eval.py", config, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("|local_perplexity") == 1
    assert_scores_of_lm_evals_backend(tmp_path, str(exported), tasks | values)


@pytest.mark.slow
def test_a_real_model_with_a_bos_token_gets_those_scores_too(tasks, tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    values = tasks | {"load": name, "eval_limit": 4, "eval_results_prefix": str(tmp_path / "real")}
    harness.run_ranks(1, evaluate, settings(values | {"device": "cpu"}))
    assert_scores_of_lm_evals_backend(tmp_path, name, values)


def assert_scores_of_lm_evals_backend(results_folder, model, values):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    theirs = simple_evaluate(
        HFLM(model, device="cpu", dtype="float32"),
        tasks=values["eval_tasks"],
        num_fewshot=values.get("eval_num_fewshot"),
        limit=values.get("eval_limit"),
        task_manager=TaskManager(include_path=values["eval_task_dir"], include_defaults=False),
        bootstrap_iters=0,
    )
    expected = metrics_of(theirs)
    assert len(expected) == 8 and expected["local_generation_chrf"] > 0
    ours = without_errors(metrics_of(read_results(results_folder)[1]))
    assert ours == pytest.approx(expected, rel=1e-4)


def _train_and_collect(values):
    from megatron.training.logging.reporting import Reporter
    from megatron.training.loop import train

    reported = {}
    Reporter.values = lambda _, step, new: reported.setdefault(step, {}).update(new)
    train(settings(values))
    return reported


@pytest.mark.parametrize(
    ("ranks", "layout"),
    [
        (2, {"zero_optimization": {"stage": 3}, "hidden_dropout": 0.1, "attention_dropout": 0.1}),
        pytest.param(1, {"compile": True, "precision": "bf16"}, marks=pytest.mark.slow),
        pytest.param(
            4,
            {"model_parallel_size": 2, "pipe_parallel_size": 2, "sequence_parallel": True},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["zero3", "compiled", "tensor-pipeline"],
)
def test_training_runs_the_tasks_and_is_not_disturbed(tiny, tasks, tmp_path, ranks, layout):
    values = tiny | layout | {"train_iters": 5, "eval_interval": 2}
    plain = harness.train(values, ranks)
    values |= tasks | {"log_dir": str(tmp_path / "scored"), "inference_batch_size": 2}
    reported = harness.run_ranks(ranks, _train_and_collect, values)[0]
    scored = harness.read_metrics(values["log_dir"])
    for key in ("loss", "grad_norm", "valid_loss"):
        assert harness.column(scored, key) == harness.column(plain, key)
    name = "validation/local_perplexity_bits_per_byte"
    bits = {step: metrics[name] for step, metrics in reported.items() if name in metrics}
    assert list(bits) == [2, 4, 5]
    assert bits[2] > bits[4] > bits[5]


@pytest.mark.slow
def test_a_later_validation_scores_as_eval_py_does(tiny, tasks, tmp_path):
    values = tiny | tasks | {"eval_num_fewshot": 1, "zero_optimization": {"stage": 3}}
    values |= {"save": str(tmp_path / "save"), "eval_results_prefix": str(tmp_path / "last")}
    reported = harness.run_ranks(2, _train_and_collect, values)[0][10]
    harness.run_ranks(1, evaluate, settings(values))
    expected = without_errors(metrics_of(read_results(tmp_path)[1]))
    assert {name: reported[f"validation/{name}"] for name in expected} == pytest.approx(
        expected, rel=1e-4
    )


@pytest.mark.slow
def test_wildcards_match_and_a_typo_gets_the_nearest_name(tasks):
    config = InferenceConfig(**tasks | {"eval_tasks": ["local_*", "helaswag"]})
    with pytest.raises(UserError, match=r"no task matches helaswag\. Did you mean hellaswag"):
        Tasks(config)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace("rows.jsonl", "gone.jsonl"), "cannot load local_choice.*gone"),
        (lambda text: text + "unsafe_code: true\n", "runs code that the model writes"),
        (lambda text: "{" + text, "holds no task"),
    ],
)
def test_a_faulty_task_is_found_before_the_weights_are_read(
    trained, tasks, tmp_path, monkeypatch, change, message
):
    monkeypatch.delattr(StoredModel, "load")
    text = Path(tasks["eval_task_dir"], "local_choice.yaml").read_text()
    (tmp_path / "task.yaml").write_text(change(text))
    values = trained | {"eval_tasks": ["local_choice"], "eval_task_dir": str(tmp_path)}
    with pytest.raises(UserError, match=message):
        evaluate(settings(values))


@pytest.mark.parametrize("start", [evaluate, COMMANDS["train"].check])
def test_a_missing_lm_eval_is_found_before_the_weights_are_read(trained, monkeypatch, start):
    monkeypatch.delattr(StoredModel, "load")
    monkeypatch.setitem(sys.modules, "lm_eval.tasks", None)
    with pytest.raises(UserError, match=r"\[eval\], run: .* pip install 'lm-eval>="):
        start(settings(trained | {"eval_tasks": ["piqa"]}))
