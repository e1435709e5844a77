"""Carrying a checkpoint's data order into the run that resumes from it."""

import math

from megatron.config.data import SplitName
from megatron.data.plan import DataPlan, SetPlan
from megatron.errors import UserError

ORDER_KEYS = ("seed", "seq_length", "pack_impl", "allow_chopped")


def resume_plan(stored: DataPlan, wanted: DataPlan) -> DataPlan:
    """`wanted`, in the order of `stored`. Files may have moved, and the run may be longer."""
    changes = [
        f"{key} ({getattr(wanted, key)}, was {getattr(stored, key)})"
        for key in ORDER_KEYS
        if getattr(wanted, key) != getattr(stored, key)
    ] + _changes(stored, wanted, "train")
    if changes:
        raise UserError(
            f"the training data differs from the checkpoint's in {', '.join(changes)}. "
            "Restore the old values to resume, or start a new run from its weights with "
            "finetune and another save folder"
        )
    kept = {
        split: _in_stored_order(stored.sets[split], planned)
        for split, planned in wanted.sets.items()
        if split in stored.sets and not _changes(stored, wanted, split)
    }
    return wanted.model_copy(update={"sets": wanted.sets | kept})


def _changes(stored: DataPlan, wanted: DataPlan, split: SplitName) -> list[str]:
    """The config keys that make a set another one, each with what became different."""
    old, new, key = stored.sets[split].sources, wanted.sets[split].sources, wanted.sets[split].key
    if len(old) != len(new):
        return [f"{key} ({len(new)} files, was {len(old)})"]
    pairs = list(zip(old, new, strict=True))
    changes = []
    for was, now in pairs:
        if was.fingerprint != now.fingerprint:
            changes.append(f"{key} ({now.prefix} does not hold what {was.prefix} held)")
        elif was.documents != now.documents:
            changes.append(f"split (documents {now.documents}, was {was.documents})")
    if not all(math.isclose(was.weight, now.weight, rel_tol=1e-12) for was, now in pairs):
        weight_keys = f"{split}_data_weights"
        if stored.weight_by_num_documents or wanted.weight_by_num_documents:
            weight_keys = "weight_by_num_documents or weighted_sampler_alpha"
        shares = ", ".join(f"{was.weight:.6g}" for was in old)
        changes.append(f"{weight_keys} (the shares were {shares})")
    return changes


def _in_stored_order(stored: SetPlan, wanted: SetPlan) -> SetPlan:
    sources = tuple(
        was.model_copy(update={"prefix": now.prefix})
        for was, now in zip(stored.sources, wanted.sources, strict=True)
    )
    return wanted.model_copy(update={"sources": sources, "replayed": stored.replayed})
