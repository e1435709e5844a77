"""The data plan. With the number of samples consumed, it fixes every batch of a run."""

import math
from itertools import accumulate, pairwise

from pydantic import BaseModel, ConfigDict

from megatron.config.data import SPLITS, DataConfig, PackImpl, SplitName
from megatron.data.packing import PACKINGS, Packing
from megatron.data.token_file import TokenFile
from megatron.errors import UserError

BLEND_MARGIN = 1.005  # GPT-NeoX orders this much more than a source's share


class _Frozen(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class SourcePlan(_Frozen):
    """A run of one token file's documents."""

    prefix: str
    fingerprint: str
    documents: tuple[int, int]
    tokens: int
    epoch_samples: int
    weight: float
    ordered_samples: int
    """The count that GPT-NeoX's order is built for. Another count is another order."""


class SetPlan(_Frozen):
    """The training, validation or test set."""

    key: str
    """The config key that names its files."""
    sources: tuple[SourcePlan, ...]
    samples: int
    """How many the run expects to read. The order does not depend on it."""
    replayed: bool
    """Under `train_epochs`, one epoch's order repeats."""


class DataPlan(_Frozen):
    seed: int
    seq_length: int
    pack_impl: PackImpl
    allow_chopped: bool
    train_iters: int
    sets: dict[SplitName, SetPlan]
    weight_by_num_documents: bool
    data_cache_path: str | None

    def describe(self) -> list[str]:
        """Lines for the start of a run: each source's tokens, share and epochs."""
        lines = [
            f"{split} data: {source.prefix}, {source.tokens:,} tokens, {source.weight:.1%} of the "
            f"samples, {planned.samples * source.weight / source.epoch_samples:,.2f} epochs"
            for split, planned in self.sets.items()
            for source in planned.sources
        ]
        if self.weight_by_num_documents:
            lines.append(
                "warning: weight_by_num_documents gives the shares above by GPT-NeoX's formula, "
                "p^alpha x (1 - p), which is not proportional to size and replaces "
                "train_data_weights. To choose the shares, switch it off and set those weights"
            )
        return lines


def replay_length(epoch_samples: int) -> int:
    """The samples that `train_epochs` repeats. GPT-NeoX leaves out an epoch's last window."""
    return max(epoch_samples - 1, 1)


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
) -> DataPlan:
    """Check the token files and plan a run on them. No index is built."""
    parts = _open_parts(data, seq_length, SPLITS if eval_iters else ("train",))
    replayed = train_iters is None
    if train_iters is None:
        train_iters = _iters_for_epochs(data, parts["train"], train_epochs, batch_size)
    evaluations = train_iters // eval_interval + 1 if eval_interval else 1
    steps = {"train": train_iters, "valid": evaluations * eval_iters, "test": eval_iters}
    return DataPlan(
        seed=seed,
        seq_length=seq_length,
        pack_impl=data.pack_impl,
        allow_chopped=data.allow_chopped or data.pack_impl == "packed",
        train_iters=train_iters,
        sets={
            split: _plan_set(data, split, packings, steps[split] * batch_size, replayed)
            for split, packings in parts.items()
        },
        weight_by_num_documents=data.weight_by_num_documents and not data.data_path,
        data_cache_path=data.data_cache_path,
    )


def split_documents(shares: list[float], documents: int) -> list[range]:
    """Consecutive runs of documents. The training part absorbs the rounding."""
    held_out = [round(share * documents) for share in shares[1:]]
    edges = accumulate([documents - sum(held_out), *held_out], initial=0)
    return [range(max(start, 0), max(stop, 0)) for start, stop in pairwise(edges)]


def _paths_key(data: DataConfig, split: SplitName) -> str:
    return "data_path" if data.data_path else f"{split}_data_paths"


def _open_parts(
    data: DataConfig, seq_length: int, splits: tuple[SplitName, ...]
) -> dict[SplitName, list[Packing]]:
    """The sources of each of `splits` that has any."""
    runs: dict[SplitName, list[tuple[TokenFile, range]]] = {}
    if data.data_path:
        file = _open_file("data_path", data.data_path)
        for split, part in zip(SPLITS, split_documents(data.split_shares, len(file)), strict=True):
            runs[split] = [(file, part)] if part or split == "train" else []
    elif data.train_data_paths:
        for split in splits:
            files = [_open_file(_paths_key(data, split), prefix) for prefix in data.paths(split)]
            runs[split] = [(file, range(len(file))) for file in files]
    else:
        raise UserError("there is no training data: set data_path or train_data_paths")
    packing = PACKINGS[data.pack_impl]
    parts = {
        split: [packing(*run, seq_length, data.allow_chopped) for run in runs[split]]
        for split in splits
        if runs[split]
    }
    for split, sources in parts.items():
        for source in sources:
            _require_a_sample(data, split, source)
    return parts


def _open_file(key: str, prefix: str) -> TokenFile:
    try:
        return TokenFile(prefix)
    except UserError as error:
        raise UserError(f"{key}: {error}") from None


def _require_a_sample(data: DataConfig, split: SplitName, source: Packing) -> None:
    if source.epoch_samples:
        return
    what, remedy = source.file.prefix, "Add data or leave it out"
    if data.data_path:
        what, remedy = f'the {split} part of {what} (split "{data.split}")', "Change split"
    if source.tokens > source.seq_length:
        fault = "every one of them too long. Set allow_chopped or raise seq_length"
    else:
        fault = f"too few for one sample. {remedy}, or lower seq_length"
    raise UserError(
        f"{_paths_key(data, split)}: {what} has {source.tokens:,} tokens in "
        f"{len(source.documents):,} documents: at seq_length {source.seq_length}, {fault}"
    )


def _iters_for_epochs(
    data: DataConfig, sources: list[Packing], epochs: int | None, batch_size: int
) -> int:
    if epochs is None:
        raise UserError("set train_iters or train_epochs")
    if data.pack_impl != "packed":
        raise UserError(
            f"train_epochs needs pack_impl packed; for {data.pack_impl} set train_iters"
        )
    if len(set(_weights(data, "train", sources))) > 1:
        raise UserError(
            "train_epochs needs equal train_data_weights and no weight_by_num_documents; "
            "for a weighted blend set train_iters"
        )
    samples = epochs * sum(replay_length(source.epoch_samples) for source in sources)
    if samples < batch_size:
        raise UserError(
            f"train_epochs: {epochs} epochs are {samples} samples, less than one batch of "
            f"{batch_size}. Raise train_epochs or lower the batch size"
        )
    return samples // batch_size


def _weights(data: DataConfig, split: SplitName, sources: list[Packing]) -> list[float]:
    if len(sources) == 1:
        return [1.0]
    weights = data.weights(split)
    if data.weight_by_num_documents:
        documents = sum(len(source.documents) for source in sources)
        shares = [len(source.documents) / documents for source in sources]
        weights = [share**data.weighted_sampler_alpha * (1 - share) for share in shares]
    total = sum(weights)
    return [weight / total for weight in weights]


def _plan_set(
    data: DataConfig, split: SplitName, packings: list[Packing], samples: int, replayed: bool
) -> SetPlan:
    sources = []
    for packing, weight in zip(packings, _weights(data, split, packings), strict=True):
        share = samples if data.data_path else math.ceil(samples * weight * BLEND_MARGIN)
        sources.append(
            SourcePlan(
                prefix=packing.file.prefix,
                fingerprint=packing.file.fingerprint,
                documents=(packing.documents.start, packing.documents.stop),
                tokens=packing.tokens,
                epoch_samples=packing.epoch_samples,
                weight=weight,
                ordered_samples=packing.epoch_samples if replayed else share,
            )
        )
    key = _paths_key(data, split)
    return SetPlan(key=key, sources=tuple(sources), samples=samples, replayed=replayed)
