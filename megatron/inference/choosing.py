"""Choosing the checkpoint that a config means, for `generate`, `eval`, `predict` and `export`."""

from megatron.checkpoint import own_progress
from megatron.checkpoint.locate import is_under
from megatron.checkpoint.origin import loads_another_model
from megatron.config import CheckpointConfig, Settings, build_section

_TYPED = ("--set", "the command line")


def choose_run(settings: Settings) -> tuple[Settings, str | None]:
    """Settings whose `load` is the model to run, and a note if that ignores `save`.

    A training config means its run: the progress in `save`, whatever the run started from.
    `load` wins if it is set on the command line, or names a model that the run did not start from.
    """
    paths = build_section(CheckpointConfig, settings)
    typed = {key for key, origin in settings.origins.items() if origin in _TYPED}
    if not paths.save or (paths.load and is_under(paths.load, paths.save)):
        return settings, None
    if not (own := own_progress(paths.model_copy(update={"iteration": None}))):
        return settings, None
    is_other = loads_another_model(paths, own)
    # In a branch's config, `iteration` is a step of its parent.
    is_branch_step = (
        "iteration" not in typed and paths.iteration == own.manifest.lineage.branched_at
    )
    step = None if is_branch_step else paths.iteration
    if is_other or (paths.load and "load" in typed and "save" not in typed):
        if is_other and is_branch_step and "load" in typed:
            settings = settings.updated({"iteration": None}, settings.origins["load"])
        return settings, f"note: this is the model in load. For {own.location}, add --set load=null"
    chosen = {"load": own.location if step is None else paths.save, "iteration": step}
    return settings.updated(chosen, "the progress in save"), None
