"""Building a run and its engine in the starting state, past any corrupt checkpoints."""

import gc
from dataclasses import replace
from pathlib import Path

from megatron.backends import backend_of
from megatron.checkpoint import CorruptCheckpoints, CorruptionError, load_optimizer, load_weights
from megatron.checkpoint.huggingface.model_folder import check_same_commit
from megatron.checkpoint.native.callback_state import read_states
from megatron.checkpoint.native.lock import unless_unreachable
from megatron.checkpoint.native.lookup import check_upload
from megatron.checkpoint.object_collectives import failing_together
from megatron.config import Settings
from megatron.data import DataPlan
from megatron.engines import ShardedModel, TorchEngine, engine_for
from megatron.errors import UserError
from megatron.model import flops_per_token
from megatron.mpu.consistency_checks import check_shared_folder, first_difference
from megatron.mpu.startup import join_job, world_size
from megatron.planner import fit_micro_batch, fit_zero_stage
from megatron.storage.paths import locate
from megatron.training.callbacks.preemption import announce
from megatron.training.distillation.setup import teacher_for
from megatron.training.logging.log_folder import LogFolder
from megatron.training.out_of_memory import explaining_out_of_memory
from megatron.training.run import Run, plan_run
from megatron.training.saver import check_probe_loss

_FLOPS_WORTH_COMPILING = 4e12
"""A minute or two of one CPU core. Compiling takes up to a minute, and saves a part of the rest."""


class _CorruptOnOtherRanksError(Exception):
    """An error raised when some ranks found a checkpoint corrupt and others did not."""


def start_run(settings: Settings, model: ShardedModel | None = None) -> tuple[Run, TorchEngine]:
    """Plan the run and build its engine. If any rank finds a corrupt checkpoint, all plan again.

    A run that starts again in one process fills its old `model`, whose hooks never let it be freed.
    """
    faults: CorruptCheckpoints = {}
    follows_rollback = model is not None
    while True:
        run = plan_run(settings, world_size(), faults)
        announce(run)
        _check_folders_are_free(run)
        run = with_fitted_micro_batch(run)
        try:
            with explaining_out_of_memory(run):
                model = _join_with_model(_eager_if_short(run), model)
                engine = build_engine(run, model)
                with failing_together(model.mesh.host, UserError):
                    states = read_states(run.source, run.start, model)
                # On XLA the state is only traced so far, and each later read would compile a graph.
                backend_of(model.device.type).synchronize()
                run = replace(run, callback_states=states, follows_rollback=follows_rollback)
                return run, engine
        except _CorruptOnOtherRanksError as found:
            faults |= found.args[0]
        except CorruptionError as error:
            if error.folder_name in faults:  # there was no other to choose
                raise
            faults[error.folder_name] = error.fault
        gc.collect()  # the half-loaded optimizer


def with_fitted_micro_batch(run: Run) -> Run:
    """Resolve a micro-batch size of `auto`, which needs the ranks' devices."""
    if run.config.training.train_micro_batch_size_per_gpu != "auto":
        return run
    batching = fit_micro_batch(run.config, run.vocab_size, run.batching, *join_job(run.config))
    return replace(run, batching=batching)


def _eager_if_short(run: Run) -> Run:
    """Turn the default compilation off where it would cost a run on a CPU more than it saves.

    The whole run counts, and not the steps that are left, so that a resume rounds the same way.
    """
    config = run.config
    backend = backend_of(join_job(config)[1].type)
    if config.parallel.compile is not None or backend.name != "cpu" or config.task.teacher:
        return run
    flops = run.tokens * flops_per_token(config, run.vocab_size, config.seq_length)
    if flops > _FLOPS_WORTH_COMPILING:
        return run
    return replace(run, config=config.updated(compile=False))


def _join_with_model(run: Run, model: ShardedModel | None) -> ShardedModel:
    mesh, device = join_job(run.config)
    save = run.config.checkpoint.save
    if save and isinstance(folder := locate(save), Path):
        check_shared_folder(folder, "save")
    if difference := first_difference(run.faults):
        raise _CorruptOnOtherRanksError(difference[2] | difference[1])
    _check_ranks_agree(run.data_plan, run.start.counters.step)
    if not run.is_rerun:
        check_same_commit(run.config)
    teacher = teacher_for(run, mesh, device, model.teacher if model else None)
    if model and model.zero:
        model.zero.expect_new_masters()
    else:
        config = fit_zero_stage(run.config, run.vocab_size, run.batching, mesh, device)
        model = ShardedModel(config, run.vocab_size, mesh, device, training=True)
    model.teacher = teacher
    return model


def _check_ranks_agree(plan: DataPlan, step: int) -> None:
    """Compare the step and the data of all ranks, since hosts can see different files."""
    blends = [planned.sources for planned in plan.sets.values()]
    sources = [s for blend in blends + [p.sources or () for p in plan.phases] for s in blend]
    difference = first_difference((step, [(s.fingerprint, s.checksum) for s in sources]))
    if difference is None:
        return
    other, (first_step, ours), (other_step, theirs) = difference
    if first_step != other_step:
        raise UserError(
            f"rank 0 starts at step {first_step}, and rank {other} at step {other_step}. "
            "All hosts must see the same checkpoints in save and load"
        )
    differing = (s.prefix for s, a, b in zip(sources, ours, theirs, strict=False) if a != b)
    raise UserError(
        f"{next(differing, 'the data')} holds other tokens for rank {other} than for rank 0. "
        "Give every host a copy of the same files"
    )


def _check_folders_are_free(run: Run) -> None:
    """Refuse another run's `log_dir` or `s3_path` early. Both are checked again under a lock."""
    ranks = join_job(run.config)[0].host
    with failing_together(ranks, UserError):
        if ranks.rank == 0 and run.config.reporting.log_dir:
            with unless_unreachable():
                LogFolder(run).check()
        if ranks.rank == 0 and run.config.checkpoint.s3_path:
            with unless_unreachable():
                check_upload(run.config.checkpoint, run.lineage.run_id, run.start.counters.step)


def build_engine(run: Run, model: ShardedModel | None = None) -> TorchEngine:
    """Bring this rank's part of the model, by default a new one, to the run's starting state."""
    model = model or _join_with_model(run, None)
    engine = engine_for(model, run.start.schedule)
    if (source := run.source) is None:
        model.initialize()
        return engine
    open_tensors = source.tensors_with_optimizer if run.start.optimizer_steps else source.tensors
    with failing_together(model.mesh.host, UserError):
        tensors = open_tensors(run.config.model)
        load_weights(model, tensors)
        load_optimizer(engine, tensors, run.start)
    check_probe_loss(engine, run)
    return engine
