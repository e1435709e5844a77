"""The run's side of a data source: its data plan, its samples, and how they are shown."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np

from megatron.checkpoint import Checkpoint
from megatron.checkpoint.neox.checkpoint import NeoxCheckpoint
from megatron.config import Config, Settings
from megatron.config.data import SPLITS, DataPhase, DataSource, SplitName
from megatron.config.parsing.secrets import without_secrets
from megatron.data import IGNORED_LABEL, DataPlan, Rows, Samples, plan_data
from megatron.data.files.labels import scored_runs
from megatron.data.files.token_record import check_token_file, take_template_of_data
from megatron.data.generated import GeneratedSamples
from megatron.data.packing.base import WHOLE_EPOCHS
from megatron.data.plan import PhasePlan, SetPlan, SourcePlan
from megatron.data.resume import phases_to_follow, resume_plan
from megatron.data.samples import object_cache
from megatron.data.summary import describe_data, describe_phases
from megatron.errors import UserError
from megatron.tokenizer import Tokenizer
from megatron.training.data_loader import Batches, DataLoader

Shown = Iterator[dict[str, Any]]
_KEYS_OF_FILES = (
    "data_path",
    *(f"{split}{kind}_data_paths" for split in SPLITS for kind in ("", "_label")),
    *("instruction_tuning", "weight_by_num_documents", "sample_order"),
    *("train_epochs", "eval_iters_per_dataset", "valid_data_names"),
)


@dataclass(frozen=True)
class RunData(ABC):
    """A data source, opened for a run. `DataSource.run_data` names the subclass."""

    loader: ClassVar[type[DataLoader]] = Batches
    """The class that makes batches of `samples`."""

    config: Config
    """The run's config, with any keys that `open` inferred from the data."""
    tokenizer: Tokenizer
    vocab_size: int

    @classmethod
    def open(
        cls,
        config: Config,
        tokenizer: Tokenizer,
        vocab_size: int,
        stated: Settings,
        stored: DataPlan | None,
    ) -> "RunData":
        """Open the source. Keys in `stated` may not be inferred; `stored` is a resumed plan."""
        return cls(config, tokenizer, vocab_size)

    @abstractmethod
    def plan(self, batch_size: int, resumed: Checkpoint | None) -> DataPlan:
        """Plan the run's data, and refuse what contradicts the plan in `resumed`."""

    @abstractmethod
    def samples(self, plan: DataPlan, split: SplitName) -> Any:
        """A split's samples for `loader`, with `prepare(first_sample)` to do any slow setup."""

    @abstractmethod
    def describe(self, plan: DataPlan) -> Iterator[str]:
        """Lines for the start of the log."""

    @abstractmethod
    def show(self, plan: DataPlan, numbers: np.ndarray, length: int) -> Shown:
        """A record for each of a step's samples, with at least `prefix` and `text`."""

    def _phases(self, resumed: Checkpoint | None) -> list[DataPhase]:
        (stored, step), asked = stored_plan(resumed), self.config.data.data_phases
        return phases_to_follow(stored, asked, step) if stored else asked or []

    def _plan_in_turn(
        self,
        sets: dict[SplitName, SetPlan],
        batch_size: int,
        train_iters: int,
        resumed: Checkpoint | None,
        data_source: dict[str, Any] | None = None,
    ) -> DataPlan:
        """The plan of samples that are neither packed nor blended."""
        stored, step = stored_plan(resumed)
        plan = DataPlan(
            revision=stored.revision if stored else WHOLE_EPOCHS,  # all order such samples alike
            seed=self.config.training.seed,
            batch_size=batch_size,
            seq_length=self.config.seq_length,
            pack_impl="unpacked",
            allow_chopped=True,
            train_iters=train_iters,
            sets=sets,
            phases=tuple(PhasePlan(change=phase) for phase in self._phases(resumed)),
            weight_by_num_documents=False,
            data_cache_path=None,
            data_source=data_source or {},
        )
        return resume_plan(stored, plan, step) if stored else plan


def open_data(
    config: Config,
    tokenizer: Tokenizer,
    vocab_size: int,
    stated: Settings,
    stored: DataPlan | None = None,
) -> RunData:
    """Open the config's `data_source`, or else the task's default."""
    objective = config.task.objective
    default = DataSource.model_validate(objective.data_source)
    source = config.data.data_source or default
    if source.gives != default.gives:
        raise UserError(
            f"{objective.label} trains on {default.gives}, but data_source {source.type} "
            f"gives {source.gives}. Change one of them"
        )
    kind = pkgutil.resolve_name(source.run_data)
    return kind.open(config, tokenizer, vocab_size, stated, stored)


class TokenData(RunData):
    """Token files, packed into samples and blended."""

    def plan(self, batch_size: int, resumed: Checkpoint | None) -> DataPlan:
        """Plan the files, and give the tokenizer the chat template that they were made with."""
        plan = self._plan_files(batch_size, resumed)
        prefixes = (source.prefix for stage in plan.stages() for source in stage.sources)
        take_template_of_data(self.tokenizer, prefixes)
        return plan

    def samples(self, plan: DataPlan, split: SplitName) -> Samples:
        data = self.config.data
        eod = self.tokenizer.eod if data.eod_mask_loss else None
        return Samples(plan, split, self.vocab_size, eod, data.document_masking, object_cache(data))

    def describe(self, plan: DataPlan) -> Iterator[str]:
        return describe_data(plan)

    def show(self, plan: DataPlan, numbers: np.ndarray, length: int) -> Shown:
        samples = self.samples(plan, "train")
        rows = samples.read(numbers)
        for row, (source, _) in enumerate(samples.locate(numbers)):
            has_answers = bool(source.planned.labels) or source.file.mask is not None
            shown = _show_row(rows, row, length, self.tokenizer, has_answers)
            yield {"prefix": source.planned.prefix, **shown}

    def _plan_files(self, batch_size: int, resumed: Checkpoint | None) -> DataPlan:
        data, training = self.config.data, self.config.training
        plan = partial(
            plan_data,
            seed=training.seed,
            seq_length=self.config.seq_length,
            batch_size=batch_size,
            train_epochs=training.train_epochs,
            eval_interval=training.eval_interval,
            eval_iters=training.eval_iters,
            check=partial(
                check_token_file,
                tokenizer=self.tokenizer,
                vocab_size=self.vocab_size,
                needs_eod=data.eod_mask_loss,
            ),
        )
        if isinstance(resumed, NeoxCheckpoint) and not data.sample_order:
            data = data.model_copy(update={"sample_order": "neox"})
        if resumed is None or resumed.progress is None:
            return plan(data, train_iters=training.train_iters)
        stored, step = stored_plan(resumed)
        # GPT-NeoX stores no plan, but its order follows from the length of the run.
        as_in_neox = {"data_phases": None} | ({"sample_order": "neox"} if step else {})
        stored = stored or plan(
            data.model_copy(update=as_in_neox),
            train_iters=resumed.settings.get("train_iters") or training.train_iters,
        )
        phases = phases_to_follow(stored, data.data_phases, step)
        data = data.model_copy(update={"data_phases": phases})
        wanted = plan(data, train_iters=training.train_iters, stored=stored)
        return resume_plan(stored, wanted, step)


class GeneratedData(RunData):
    """Samples that `DataSource.sample` makes on request."""

    @property
    def source(self) -> DataSource:
        assert self.config.data.data_source
        return self.config.data.data_source

    def plan(self, batch_size: int, resumed: Checkpoint | None) -> DataPlan:
        config, training = self.config, self.config.training
        self._refuse_keys_of_files()
        if not training.train_iters:
            raise UserError(
                f"set train_iters or train_tokens: data_source {self.source.type} is endless"
            )
        # A changed seed or length is refused by name, so it must not change the fingerprint.
        stored, _ = stored_plan(resumed)
        seed = stored.seed if stored else training.seed
        length = stored.seq_length if stored else config.seq_length
        held_out = [split for split in SPLITS[1:] if split in self.source.splits]
        sets = {}
        for split in SPLITS[:1] + tuple(held_out if training.eval_iters else ()):
            fingerprint = self._samples(split, seed, length).fingerprint()
            source = SourcePlan(prefix=self.source.type, fingerprint=fingerprint)
            sets[split] = SetPlan(key="data_source", sources=(source,), samples=0, replayed=False)
        keys = without_secrets(self.source.model_dump(mode="json"))
        return self._plan_in_turn(sets, batch_size, training.train_iters, resumed, keys)

    def samples(self, plan: DataPlan, split: SplitName) -> GeneratedSamples:
        return replace(
            self._samples(split, plan.seed, plan.seq_length),
            stages=plan.stages(split),
            eod_mask_loss=self.config.data.eod_mask_loss,
            document_masking=self.config.data.document_masking,
        )

    def describe(self, plan: DataPlan) -> Iterator[str]:
        keys = (f", {key} {value}" for key, value in plan.data_source.items() if key != "type")
        yield f"data source: {self.source.type}{''.join(keys)}; splits: {', '.join(plan.sets)}"
        yield from describe_phases(plan)

    def show(self, plan: DataPlan, numbers: np.ndarray, length: int) -> Shown:
        rows = self.samples(plan, "train").read(numbers)
        is_masked = bool((rows.labels == IGNORED_LABEL).any())
        for row in range(len(numbers)):
            shown = _show_row(rows, row, length, self.tokenizer, is_masked)
            yield {"prefix": self.source.type, **shown}

    def _samples(self, split: SplitName, seed: int, length: int) -> GeneratedSamples:
        return GeneratedSamples(self.source, split, seed, length, self.vocab_size, self.tokenizer)

    def _refuse_keys_of_files(self) -> None:
        data, resolved = self.config.data, self.config.resolved()
        keys = [key for key in _KEYS_OF_FILES if resolved[key]]
        keys += ["pack_impl"] * (data.pack_impl != "packed")
        for key in ("train_data_paths", "train_data_weights"):
            if any(getattr(phase, key) for phase in data.data_phases or ()):
                keys.append(f"{key} in data_phases")
        if keys:
            raise UserError(
                f"data_source {self.source.type} reads no token files, so it does not work with "
                f"{', '.join(keys)}. Remove that, or set it to null"
            )


def stored_plan(resumed: Checkpoint | None) -> tuple[DataPlan | None, int]:
    """A checkpoint's data plan and step."""
    progress = resumed.progress if resumed else None
    return (progress.data_plan, progress.counters.step) if progress else (None, 0)


def _show_row(
    rows: Rows, row: int, length: int, tokenizer: Tokenizer, with_answers: bool
) -> dict[str, Any]:
    """A row's ids, and its text up to the last predicted token, which leaves out padding."""
    named = rows._asdict().items()
    fields = {key: ids[row, :length].tolist() for key, ids in named if ids is not None}
    tokens, labels = fields["tokens"], fields["labels"]
    if with_answers:
        fields["answers"] = list(map(tokenizer.detokenize, scored_runs(labels)))
    scored = [index for index, label in enumerate(labels) if label != IGNORED_LABEL]
    seen = [*tokens[: scored[-1] + 1], labels[scored[-1]]] if scored else tokens[:1]
    return {"text": tokenizer.detokenize(seen), **fields}
