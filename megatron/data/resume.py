"""Continuing a checkpoint's sample order, and refusing a config that contradicts it."""

import math
from collections.abc import Sequence

from megatron.config.data import DataPhase, SplitName
from megatron.data.plan import DataPlan, PhasePlan, SetPlan, SourcePlan
from megatron.errors import UserError

ORDER_KEYS = ("sample_order", "seed", "seq_length", "pack_impl", "allow_chopped")
_REFRESHED_FIELDS = ("prefix", "labels", "losses", "checksum", "mean_epoch_samples")
_PHASE_KEYS = ("train_batch_size", "seq_length", "skip_steps")


def phases_to_follow(stored: DataPlan, asked: list[DataPhase] | None, step: int) -> list[DataPhase]:
    """The phases that began by `step`, then the config's later ones, or else the stored ones."""
    if asked is None:
        return [phase.change for phase in stored.phases]
    restated = {change.step: change for change in asked if change.step <= step}
    past = [phase.change for phase in stored.phases if phase.change.step <= step]
    past = [restated.pop(change.step, change) for change in past]
    if restated:
        raise UserError(
            f"data_phases: the phase at step {min(restated)} would rewrite the past, since the "
            f"run is at step {step} without it. {_remedy(min(restated), step)}"
        )
    return past + [change for change in asked if change.step > step]


def resume_plan(stored: DataPlan, wanted: DataPlan, step: int) -> DataPlan:
    """Return `wanted` in the order of `stored`. Files may have moved, and the run may grow."""
    past = [phase for phase in stored.phases if phase.change.step <= step]
    _refuse_another_source(stored, wanted)
    _refuse_rewritten_files(stored, past, wanted)
    changes = _differences(stored, wanted, ORDER_KEYS) + _set_changes(stored, wanted, "train")
    if changes:
        raise UserError(
            f"the training data differs from the checkpoint's in {', '.join(changes)}. Restore "
            "the old values to resume. To change the blend or seq_length from here on, put the "
            f"new values in an entry of data_phases with step: {step + 1}. For other changes, "
            "start a new run from its weights with finetune and another save folder"
        )
    phases = [_kept_phase(was, now, step) for was, now in zip(past, wanted.phases, strict=False)]
    kept = {
        split: _kept_set(stored, wanted, split, step)
        for split in wanted.sets
        if split in stored.sets
    }
    return wanted.model_copy(
        update={
            "revision": stored.revision,
            "rollbacks": stored.rollbacks,
            "sets": wanted.sets | kept,
            "phases": (*phases, *wanted.phases[len(past) :]),
        }
    )


def blend_changes(
    old: Sequence[SourcePlan],
    new: Sequence[SourcePlan],
    paths_key: str = "train_data_paths",
    weights_key: str = "train_data_weights",
) -> list[str]:
    """The config keys in which two blends differ, each with the difference."""
    if len(old) != len(new):
        return [f"{paths_key} ({len(new)} files, was {len(old)})"]
    pairs = list(zip(old, new, strict=True))
    changes = []
    for was, now in pairs:
        if not was.holds_same(now) and (was.labels or now.labels):
            changes.append(
                f"{paths_key} or its labels ({now.prefix} with {now.labels or 'none'} does not "
                f"hold what {was.prefix} with {was.labels or 'none'} held)"
            )
        elif not was.holds_same(now):
            changes.append(f"{paths_key} ({now.prefix} does not hold what {was.prefix} held)")
        elif was.documents != now.documents:
            changes.append(f"split (documents {now.documents}, was {was.documents})")
    if not all(math.isclose(was.weight, now.weight, rel_tol=1e-12) for was, now in pairs):
        shares = ", ".join(f"{was.weight:.6g}" for was in old)
        changes.append(f"{weights_key} (the shares were {shares})")
    return changes


def _refuse_another_source(stored: DataPlan, wanted: DataPlan) -> None:
    """Compare generated sources. The fingerprint covers a key that only one plan has."""
    old, new = stored.data_source, wanted.data_source
    changes = [
        f"data_source.{key} ({value}, was {old[key]})"
        for key, value in new.items()
        if old.get(key, value) != value
    ]
    if old.get("type") != new.get("type"):
        changes = [f"data_source ({new.get('type', 'files')}, was {old.get('type', 'files')})"]
    splits = stored.sets.keys() & wanted.sets.keys()
    if new and not changes and any(_set_changes(stored, wanted, split) for split in splits):
        changes = [f"the samples of data_source {new['type']} (its code or its input changed)"]
    if changes:
        raise UserError(
            f"the training data differs from the checkpoint's in {', '.join(changes)}. Restore "
            "that to resume, or start a new run from its weights with finetune and another save "
            "folder"
        )


def _refuse_rewritten_files(stored: DataPlan, past: list[PhasePlan], wanted: DataPlan) -> None:
    """Refuse a file that kept its name and changed its content, in any split."""
    blends = [
        (planned.key, stored.sets[split].sources, planned.sources)
        for split, planned in wanted.sets.items()
        if split in stored.sets
    ]
    blends += [
        (f"data_phases, step {was.change.step}", was.sources or (), now.sources or ())
        for was, now in zip(past, wanted.phases, strict=False)
    ]
    for key, old, new in blends:
        by_name = {(was.prefix, was.labels): was for was in old}
        for now in new:
            if not by_name.get((now.prefix, now.labels), now).holds_same(now):
                raise UserError(
                    f"{key}: {now.name} does not hold what it held when the checkpoint was saved. "
                    "Restore it. To use the new content, give it another name: in an entry "
                    "of data_phases for training, or in place of the old for validation or test"
                )


def _differences(old: object, new: object, keys: Sequence[str]) -> list[str]:
    values = ((key, getattr(old, key), getattr(new, key)) for key in keys)
    return [f"{key} ({now}, was {was})" for key, was, now in values if was != now]


def _remedy(phase_step: int, step: int) -> str:
    return (
        f"Make the change from step {step + 1} or later, or branch off: set load and an iteration "
        f"below {phase_step}, and a new save folder"
    )


def _set_changes(stored: DataPlan, wanted: DataPlan, split: SplitName) -> list[str]:
    weights_key = f"{split}_data_weights"
    if stored.weight_by_num_documents or wanted.weight_by_num_documents:
        weights_key = "weight_by_num_documents or weighted_sampler_alpha"
    old, new = stored.sets[split], wanted.sets[split]
    return blend_changes(old.sources, new.sources, new.key, weights_key)


def _kept_phase(was: PhasePlan, now: PhasePlan, step: int) -> PhasePlan:
    changes = _differences(was.change, now.change, _PHASE_KEYS)
    if was.sources and now.sources:
        changes += blend_changes(was.sources, now.sources)
    elif was.sources or now.sources:
        changes = changes or ["train_data_paths or train_data_weights"]
    if changes:
        raise UserError(
            f"data_phases: the phase at step {was.change.step} would rewrite the past, since it "
            f"differs from the checkpoint's in {', '.join(changes)}. Restore it. "
            + _remedy(was.change.step, step)
        )
    sources = _moved(was.sources or (), now.sources or ())
    return PhasePlan(change=now.change, sources=sources or None)


def _kept_set(stored: DataPlan, wanted: DataPlan, split: SplitName, step: int) -> SetPlan:
    """A split in the stored order, unless the config names other files or weights for it."""
    old, new = stored.sets[split], wanted.sets[split]
    if _set_changes(stored, wanted, split):
        return new.model_copy(update={"since": step})
    sources = _moved(old.sources, new.sources)
    return new.model_copy(update={"sources": sources, "replayed": old.replayed, "since": old.since})


def _moved(stored: Sequence[SourcePlan], wanted: Sequence[SourcePlan]) -> tuple[SourcePlan, ...]:
    """The stored sources at their new paths. The weights stay: their last bit can decide a tie."""
    return tuple(
        was.model_copy(update={key: getattr(now, key) for key in _REFRESHED_FIELDS})
        for was, now in zip(stored, wanted, strict=True)
    )
