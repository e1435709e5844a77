"""Making a data plan from a config and its token files. No index is built."""

import math
from collections.abc import Iterator, Sequence

from megatron.config.data import SPLITS, DataConfig, DataPhase, SplitName
from megatron.data.budget import steps_for_samples
from megatron.data.corpora import Corpora, FileCheck, blaming
from megatron.data.files.checksums import Checksums
from megatron.data.files.content import forget_objects
from megatron.data.files.labels import LabelledFile
from megatron.data.packing import Packing
from megatron.data.packing.base import WHOLE_EPOCHS
from megatron.data.plan import (
    DataPlan,
    PhasePlan,
    SetPlan,
    SourcePlan,
    corpus_keys,
    expected_epochs,
    replay_length,
)
from megatron.data.resume import blend_changes
from megatron.errors import UserError

BLEND_MARGIN = 1.005  # GPT-NeoX orders this much more than a source's share


def plan_data(
    data: DataConfig,
    *,
    seed: int,
    seq_length: int,
    batch_size: int,
    train_iters: int | None,
    train_epochs: int | None,
    eval_interval: int,
    eval_iters: int,
    check: FileCheck | None = None,
    stored: DataPlan | None = None,
) -> DataPlan:
    """Plan the token files. `check` may refuse each file; `stored` is a resumed run's plan."""
    if stored and not data.sample_order:
        data = data.model_copy(update={"sample_order": stored.sample_order})
    checksums = Checksums(data.data_cache_path, stored.checksums if stored else None)
    forget_objects()
    corpora, parts = Corpora(data, check, checksums, stored.fingerprints() if stored else ()), {}
    for split in SPLITS if eval_iters else SPLITS[:1]:
        if members := corpora.of_set(split):
            with blaming(corpora.key(split)):
                parts[split] = corpora.packed(members, split, seq_length)
    for change in data.data_phases or ():  # no checksum is final until every file is open
        with blaming(f"data_phases, step {change.step}"):
            corpora.named(change.train_data_paths or (), change.train_label_data_paths)
    is_neox = data.sample_order == "neox"
    replayed = train_iters is None and data.pack_impl == "packed" and is_neox
    by_size = stored.weight_by_size if stored else train_iters is None and not is_neox
    if train_iters is None:
        train_iters = _iters_for_epochs(data, parts["train"], train_epochs, batch_size)
    evaluations = train_iters // eval_interval + 1 if eval_interval else 1
    steps = {"train": train_iters, "valid": evaluations * eval_iters, "test": eval_iters}
    sets = {}
    for split, part in parts.items():
        key, samples = corpora.key(split), steps[split] * batch_size
        weights = _weights(data, split, part, by_size and split == "train")
        sources = _plan_blend(corpora, part, weights)
        if corpora.revision < WHOLE_EPOCHS:
            sources = tuple(_in_neox_order(each, key, samples, replayed) for each in sources)
        sets[split] = SetPlan(key=key, sources=sources, samples=samples, replayed=replayed)
    phases = _plan_phases(data.data_phases or (), corpora, parts["train"], sets["train"].sources)
    plan = DataPlan(
        revision=corpora.revision,
        seed=seed,
        batch_size=batch_size,
        seq_length=seq_length,
        pack_impl=data.pack_impl,
        allow_chopped=data.allow_chopped or data.pack_impl == "packed",
        train_iters=train_iters,
        sets=sets,
        phases=tuple(phases),
        weight_by_num_documents=data.weight_by_num_documents and not data.data_path,
        weight_by_size=by_size,
        data_cache_path=data.data_cache_path,
        checksums=checksums.found,
    )
    only_skips = all(phase.change.only_skips for phase in plan.phases)
    return plan if only_skips else _without_unread_epochs(plan)


def _iters_for_epochs(
    data: DataConfig, sources: list[Packing], epochs: int | None, batch_size: int
) -> int:
    if epochs is None:
        raise UserError("set train_iters, train_tokens, tokens_per_parameter or train_epochs")
    if data.pack_impl not in ("packed", "best_fit"):
        raise UserError(
            f"train_epochs needs pack_impl packed or best_fit; for {data.pack_impl} set train_iters"
        )
    if data.pack_impl == "best_fit":
        is_weighted = bool(data.train_data_weights or data.weight_by_num_documents)
    else:
        is_weighted = len(set(_weights(data, "train", sources))) > 1
    if data.pack_impl == "packed" and data.sample_order == "neox":
        samples = epochs * sum(replay_length(source.epoch_samples) for source in sources)
    else:
        samples = epochs * sum(map(_size, sources))
        if samples >= batch_size or data.pack_impl == "best_fit":
            samples += -samples % batch_size  # the next epoch fills the last batch
    if is_weighted and len(sources) > 1:
        raise UserError(
            "train_epochs needs equal train_data_weights (under best_fit, none) and no "
            "weight_by_num_documents; for a weighted blend set train_iters"
        )
    if samples < batch_size:
        raise UserError(
            f"train_epochs: {epochs} epochs are {samples} samples, less than one batch of "
            f"{batch_size}. Raise train_epochs or lower the batch size"
        )
    phases = data.data_phases or ()
    if any(each.train_data_paths or each.train_data_weights or each.seq_length for each in phases):
        raise UserError(
            "data_phases: with train_epochs a phase can only skip, or change the batch size. "
            f"Set train_iters: {samples // batch_size} in its place"
        )
    return steps_for_samples(samples - samples % batch_size, batch_size, phases)


def _size(source: Packing) -> int:
    """The number of samples that it takes to read every document."""
    return math.ceil(source.mean_epoch_samples)


def _weights(
    data: DataConfig, split: SplitName, sources: list[Packing], by_size: bool = False
) -> list[float]:
    if len(sources) == 1:
        return [1.0]
    weights = data.weights(split) or [_size(s) if by_size else s.default_weight for s in sources]
    if data.weight_by_num_documents:
        documents = sum(len(source.corpus.documents) for source in sources)
        shares = [len(source.corpus.documents) / documents for source in sources]
        weights = [share**data.weighted_sampler_alpha * (1 - share) for share in shares]
    return _normalised(weights)


def _normalised(weights: Sequence[float]) -> list[float]:
    total = sum(weights)
    return [weight / total for weight in weights]


def _in_neox_order(source: SourcePlan, key: str, samples: int, replayed: bool) -> SourcePlan:
    share = samples if key == "data_path" else math.ceil(samples * source.weight * BLEND_MARGIN)
    ordered = source.epoch_samples if replayed else share
    return source.model_copy(update={"ordered_samples": ordered})


def _plan_blend(
    corpora: Corpora, packings: list[Packing], weights: list[float]
) -> tuple[SourcePlan, ...]:
    """Plan a blend. Under whole epochs, a repeated file adds its weight to its first entry."""
    checksums = [corpora.checksums.of(packing.corpus.file) for packing in packings]
    if corpora.revision >= WHOLE_EPOCHS:
        first: dict[tuple[str, int | None], int] = {}
        listed, weights = weights, [0.0] * len(weights)
        for at, (packing, checksum) in enumerate(zip(packings, checksums, strict=True)):
            weights[first.setdefault((packing.corpus.file.fingerprint, checksum), at)] += listed[at]
    return tuple(map(_plan_source, packings, weights, checksums))


def _plan_source(packing: Packing, weight: float, checksum: int | None) -> SourcePlan:
    file = packing.corpus.file
    return SourcePlan(
        prefix=file.prefix,
        fingerprint=file.fingerprint,
        documents=(packing.corpus.documents.start, packing.corpus.documents.stop),
        tokens=packing.corpus.tokens,
        epoch_samples=packing.epoch_samples,
        weight=weight,
        checksum=checksum,
        mean_epoch_samples=packing.mean_epoch_samples if packing.epochs_vary else None,
        labels=file.labels.prefix if isinstance(file, LabelledFile) else None,
        losses=packing.losses,
    )


def _plan_phases(
    changes: Sequence[DataPhase],
    corpora: Corpora,
    packings: list[Packing],
    sources: tuple[SourcePlan, ...],
) -> Iterator[PhasePlan]:
    for change in changes:
        before, length = sources, packings[0].seq_length
        paths, weights = change.train_data_paths, [source.weight for source in sources]
        with blaming(f"data_phases, step {change.step}"):
            if paths or change.seq_length:
                members = [old.corpus for old in packings]
                if paths:
                    members = corpora.named(paths, change.train_label_data_paths)
                packings = corpora.packed(members, "train", change.seq_length or length)
            if paths or change.train_data_weights:
                defaults = [packing.default_weight for packing in packings]
                weights = _normalised(change.train_data_weights or defaults)
            if len(weights) != len(packings):
                raise UserError(
                    f"train_data_weights has {len(weights)} entries, but the blend there has "
                    f"{len(packings)} files. Give one for each, or new train_data_paths"
                )
        sources = _plan_blend(corpora, packings, weights)
        is_new = packings[0].seq_length != length or blend_changes(before, sources)
        yield PhasePlan(change=change, sources=sources if is_new else None)


def _without_unread_epochs(plan: DataPlan) -> DataPlan:
    """Drop GPT-NeoX's order where it plans too many epochs, which would leave some text unread."""
    train, needed = plan.sets["train"], expected_epochs(plan.stages(), at_most=True)[-1]
    sources, margin = [], 1 if train.key == "data_path" else BLEND_MARGIN
    for key, source in zip(corpus_keys(train.sources), train.sources, strict=True):
        enough = max(math.ceil(needed[key] * margin), 1) * source.epoch_samples
        if source.ordered_samples > enough:
            source = source.model_copy(update={"ordered_samples": 0})  # one epoch at a time
        sources.append(source)
    train = train.model_copy(update={"sources": tuple(sources)})
    return plan.model_copy(update={"sets": plan.sets | {"train": train}})
