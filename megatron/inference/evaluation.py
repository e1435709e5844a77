"""Finding, loading and running lm-eval's tasks, for `eval.py` and during training."""

import difflib
import itertools
import json
import os
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from megatron.config import InferenceConfig, LaunchConfig, ReportingConfig, Settings
from megatron.config.launch import RankInfo
from megatron.errors import UserError, import_optional
from megatron.inference.language_model import Leader, lead
from megatron.inference.loading import StoredModel
from megatron.runtime import heartbeat
from megatron.storage.outputs import OutputFile

# Results get published. These keys hold accounts and addresses, and have no bearing on a score.
_PRIVATE_KEYS = {*ReportingConfig.model_fields, *LaunchConfig.model_fields, "s3_path"}
# GPT-NeoX's, without pubmedqa: its data set is a loading script, which `datasets` 4 and 5 refuse.
DEFAULT_TASKS = ("lambada", "piqa", "hellaswag", "winogrande", "mathqa", "triviaqa")
# The defaults of lm-eval's own command, so that both show a model the same examples.
_PYTHON_SEED, _NUMPY_SEED, _FEWSHOT_SEED = 0, 1234, 1234
_BOOTSTRAP_SAMPLES = 100_000
_REFUSED = {"UNSAFE_CODE": "runs code that the model writes", "MULTIMODAL": "is not text alone"}


def evaluate(
    settings: Settings, overwrite: bool = False
) -> tuple[StoredModel, dict[str, float] | None]:
    """The model that was scored and, on rank 0, its metrics."""
    stored, tasks = StoredModel.find(settings), []
    results_file(stored).check()
    if RankInfo.from_environment().rank == 0:  # fails before the weights are read
        tasks.append(Tasks(stored.config.inference))
    return stored, lead(stored.load(), lambda leader: _report(leader, tasks[0], stored, overwrite))


def results_file(stored: StoredModel, overwrite: bool = False) -> OutputFile:
    """The results file, named after the time, and numbered if that name is taken."""
    prefix = os.path.expanduser(stored.config.inference.eval_results_prefix)  # noqa: PTH111
    stem = f"{prefix and prefix + '_'}eval_results_{time.strftime('%m-%d-%Y-%H-%M-%S')}"
    names = itertools.chain([f"{stem}.json"], (f"{stem}_{n}.json" for n in itertools.count(2)))
    name = next(name for name in names if overwrite or not os.path.lexists(name))
    return OutputFile(Path(name), "eval_results_prefix", overwrite)


def _report(
    leader: Leader, tasks: "Tasks", stored: StoredModel, overwrite: bool
) -> dict[str, float]:
    inference, resolved = stored.config.inference, stored.config.resolved()
    results = tasks.run(leader)
    from lm_eval.utils import handle_non_serializable, make_table

    results["metrics"] = {f"eval/{name}": value for name, value in metrics_of(results).items()}
    results["config"] = {
        "model": stored.checkpoint.location,
        "model_args": {key: value for key, value in resolved.items() if key not in _PRIVATE_KEYS},
        "num_fewshot": inference.eval_num_fewshot,
        "limit": inference.eval_limit,
        "batch_size": inference.inference_batch_size,
    }
    output = results_file(stored, overwrite)
    text = json.dumps(results, indent=2, default=handle_non_serializable)
    print(json.dumps(results["results"], indent=2, default=handle_non_serializable), flush=True)
    output.write([text])
    print(f"{make_table(results)}\nwrote {output.path}", flush=True)
    return results["metrics"]


class Tasks:
    """The tasks that the config names, with their data."""

    def __init__(self, config: InferenceConfig) -> None:
        self._limit = config.eval_limit
        patterns = config.eval_tasks or DEFAULT_TASKS
        manager = _task_manager(config.eval_task_dir, patterns)
        self._loaded = _load(manager, _matching(manager, patterns))
        for name, task in self._loaded["tasks"].items():
            for flag, reason in _REFUSED.items():
                if getattr(task, flag, False):
                    raise UserError(
                        f"eval_tasks: {name} {reason}. Export the model, and run lm-eval on that."
                    )
            own, asked = task.get_config("num_fewshot"), config.eval_num_fewshot
            # A task that says 0 has its examples in the prompt already, or cannot take any.
            task.set_config("num_fewshot", (own or 0) if own == 0 or asked is None else asked)

    @heartbeat.phase("evaluating")
    def run(self, leader: Leader, with_errors: bool = True) -> dict[str, Any]:
        """Return lm-eval's results. Some standard errors take long to estimate."""
        from lm_eval.evaluator import evaluate

        from megatron.inference.adapter import LmEvalAdapter

        _seed_like_lm_eval()
        for task in self._loaded["tasks"].values():
            task.set_fewshot_seed(_FEWSHOT_SEED)
        return evaluate(
            lm=LmEvalAdapter(leader),
            task_dict=self._loaded,
            limit=self._limit,
            bootstrap_iters=_BOOTSTRAP_SAMPLES if with_errors else 0,
            log_samples=False,
        )


def metrics_of(results: dict[str, Any]) -> dict[str, float]:
    """The results by `{task}_{metric}`. A filter other than `none` follows after a comma."""
    return {
        f"{task}_{metric.removesuffix(',none')}": float(value)
        for task, metrics in results["results"].items()
        for metric, value in metrics.items()
        if "," in metric and isinstance(value, int | float | np.number)
    }


def _seed_like_lm_eval() -> None:
    random.seed(_PYTHON_SEED)
    np.random.seed(_NUMPY_SEED)


def _task_manager(folder: str | None, patterns: Sequence[str]) -> Any:
    new_manager = import_optional("lm_eval.tasks", "eval_tasks", "eval").TaskManager
    if folder is None:
        return new_manager()
    if not Path(folder).is_dir():
        raise UserError(f"eval_task_dir: there is no folder {folder}")
    # Listing lm-eval's own tasks means parsing thousands of files.
    own = new_manager(include_path=folder, include_defaults=False)
    if not own.all_tasks:
        raise UserError(
            f"eval_task_dir: {folder} holds no task: no valid .yaml file with a `task` key"
        )
    return own if set(patterns) <= set(own.all_subtasks) else new_manager(include_path=folder)


def _matching(manager: Any, patterns: Sequence[str]) -> list[str]:
    for pattern in patterns:
        if not manager.match_tasks([pattern]):
            nearest = difflib.get_close_matches(pattern, manager.all_tasks, n=1)
            advice = f"Did you mean {nearest[0]}?" if nearest else "`lm-eval ls tasks` lists them."
            raise UserError(f"eval_tasks: no task matches {pattern}. {advice}")
    return manager.match_tasks(list(patterns))


def _load(manager: Any, names: list[str]) -> dict[str, Any]:
    _seed_like_lm_eval()  # some tasks shuffle their answers as they load
    try:
        return manager.load(names)
    except Exception as error:  # from a task's file, its template, its code or its download
        reason = str(error).strip().partition("\n")[0]
        raise UserError(
            f"eval_tasks: cannot load {', '.join(names):.200} ({type(error).__name__}: {reason}). "
            "Check the task's file, and that its data set is in the cache or can be downloaded."
        ) from None
