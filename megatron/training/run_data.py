"""The data plan of a run: from its config, its checkpoint, and the agreement of its ranks."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from megatron.checkpoint import Checkpoint
from megatron.checkpoint.neox.checkpoint import NeoxCheckpoint
from megatron.config import Batching, Config
from megatron.config.data import SplitName
from megatron.data import (
    DataPlan,
    Samples,
    Stage,
    describe_data,
    phases_to_follow,
    plan_data,
    resume_plan,
)
from megatron.data.corpora import FileCheck, blaming
from megatron.data.files.chat_template import take_template_of_data
from megatron.data.files.token_record import check_token_file
from megatron.errors import UserError
from megatron.mpu.consistency_checks import first_difference
from megatron.tokenizer import Tokenizer


@dataclass(frozen=True)
class TokenData:
    """What a language model trains on. `ExampleData` is its counterpart for the other tasks."""

    config: Config
    tokenizer: Tokenizer
    vocab_size: int

    def plan(self, batch_size: int, resumed: Checkpoint | None) -> DataPlan:
        """Also gives the tokenizer the chat template that made the training files."""
        check = partial(
            check_token_file,
            tokenizer=self.tokenizer,
            vocab_size=self.vocab_size,
            needs_eod=self.config.data.eod_mask_loss,
        )
        plan = _plan_token_files(self.config, batch_size, check, resumed)
        prefixes = (source.prefix for stage in plan.stages() for source in stage.sources)
        take_template_of_data(self.tokenizer, prefixes)
        return plan

    def samples(self, plan: DataPlan, split: SplitName) -> Samples:
        data = self.config.data
        eod = self.tokenizer.eod if data.eod_mask_loss else None
        return Samples(plan, split, self.vocab_size, eod, data.document_masking)

    def describe(self, plan: DataPlan) -> Iterator[str]:
        return describe_data(plan)


def _plan_token_files(
    config: Config, batch_size: int, check: FileCheck, resumed: Checkpoint | None
) -> DataPlan:
    training = config.training
    plan = partial(
        plan_data,
        seed=training.seed,
        seq_length=config.seq_length,
        batch_size=batch_size,
        train_epochs=training.train_epochs,
        eval_interval=training.eval_interval,
        eval_iters=training.eval_iters,
        check=check,
    )
    data = config.data
    if isinstance(resumed, NeoxCheckpoint) and not data.sample_order:
        data = data.model_copy(update={"sample_order": "neox"})
    if resumed is None or resumed.progress is None:
        return plan(data, train_iters=training.train_iters)
    step = resumed.progress.counters.step
    # GPT-NeoX stores no plan, but its order follows from the length of the run.
    stored = resumed.progress.data_plan or plan(
        data.model_copy(update={"data_phases": None} | ({"sample_order": "neox"} if step else {})),
        train_iters=resumed.settings.get("train_iters") or training.train_iters,
    )
    data = data.model_copy(update={"data_phases": phases_to_follow(stored, data.data_phases, step)})
    return resume_plan(stored, plan(data, train_iters=training.train_iters, stored=stored), step)


def batching_of(stage: Stage, config: Config, batching: Batching) -> Batching:
    """Refuses a stage that does not suit the model or the layout."""
    with blaming(f"data_phases, step {stage.steps.start}"):
        if stage.seq_length != config.seq_length:
            config.updated(seq_length=stage.seq_length)
        return batching.resized(stage.batch_size, stage.seq_length / config.seq_length)


def check_ranks_agree(plan: DataPlan, step: int) -> None:
    """Each rank plans from the files that its host sees, which need not be the same ones."""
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
