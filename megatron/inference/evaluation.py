"""`eval.py`: a stored model's scores on lm-eval tasks."""

import json

from megatron.config import LaunchConfig, ReportingConfig, Settings
from megatron.inference.leader import Leader, lead
from megatron.inference.loading import StoredModel
from megatron.inference.output_files import results_file
from megatron.inference.tasks import Tasks, metrics_of

# Results get published. These keys hold accounts and addresses, and have no bearing on a score.
_PRIVATE_KEYS = {*ReportingConfig.model_fields, *LaunchConfig.model_fields, "s3_path"}


def check_evaluation(settings: Settings) -> None:
    Tasks(_find_model(settings).config.inference)


def evaluate(
    settings: Settings, overwrite: bool = False
) -> tuple[StoredModel, dict[str, float] | None]:
    """The model that was scored and, on rank 0, its metrics."""
    stored = _find_model(settings)
    return stored, lead(stored.load(), lambda leader: _report(leader, stored, overwrite))


def _find_model(settings: Settings) -> StoredModel:
    stored = StoredModel.find(settings)
    results_file(stored).check()
    return stored


def _report(leader: Leader, stored: StoredModel, overwrite: bool) -> dict[str, float]:
    inference, resolved = stored.config.inference, stored.config.resolved()
    results = Tasks(inference).run(leader)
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
