"""The start-up table: each data set's tokens, share and epochs, and what each phase changes."""

from collections.abc import Iterator

from megatron.config.data import SplitName
from megatron.data.plan import DataPlan, SourcePlan, corpus_keys, expected_epochs, last_stages

SPLIT_TITLES = {"train": "training", "valid": "validation", "test": "test"}


def describe_data(plan: DataPlan) -> Iterator[str]:
    for split in plan.sets:
        yield from _tables(plan, split)
    yield from describe_phases(plan)
    if plan.valid_samples and "valid" in plan.sets:
        tokens = plan.valid_samples * plan.seq_length
        yield f"each validation scores the same {tokens:,} tokens; valid_tokens sets that number"
    for split, planned in plan.sets.items():
        if planned.since:
            yield (
                f"the {SPLIT_TITLES[split]} data was replaced after step {planned.since:,}: "
                "earlier losses are not comparable"
            )
    if plan.sample_order == "neox" and plan.pack_impl != "best_fit":
        yield "sample order: GPT-NeoX's, in which a document can repeat before all have been read"
    if plan.pack_impl == "packed" and any(source.labels for source in plan.sets["train"].sources):
        yield (
            "note: pack_impl is packed, as in GPT-NeoX, so a sample can end between a question "
            "and its answer. instruction_tuning: true keeps examples whole and apart"
        )
    if plan.weight_by_num_documents:
        yield (
            "warning: weight_by_num_documents gives the shares above by GPT-NeoX's formula, "
            "p^alpha x (1 - p), which is not proportional to size and replaces "
            "train_data_weights. To choose the shares, switch it off and set those weights"
        )


def describe_phases(plan: DataPlan) -> Iterator[str]:
    for change in (phase.change for phase in plan.phases):
        late = ", which is past train_iters" * (change.step > plan.train_iters)
        changes = [
            (change.train_data_paths or change.train_data_weights) and "another blend",
            change.train_batch_size and f"batches of {change.train_batch_size:,} samples",
            change.seq_length and f"samples of {change.seq_length:,} tokens",
            change.skip_steps and f"the batches of {change.skip_steps:,} steps are skipped",
        ]
        yield f"from step {change.step:,}{late}: {', '.join(text for text in changes if text)}"


def _tables(plan: DataPlan, split: SplitName) -> Iterator[str]:
    """A table for each blend. Epochs count from the start of the run to the end of that blend."""
    stages = plan.stages(split)
    blends = last_stages(stages)
    for stage, epochs in zip(blends, expected_epochs(stages), strict=True):
        until = f", up to step {stage.steps.stop - 1:,}" * (len(blends) > 1)
        if len(stage.sources) == 1:
            [source], [key] = stage.sources, corpus_keys(stage.sources)
            yield (
                f"{SPLIT_TITLES[split]} data{until}: {source.prefix}; {source.tokens:,} tokens, "
                f"{epochs[key]:,.2f} epochs"
            )
            yield from _document_counts(source, stage.seq_length, plan, indent=2)
            continue
        yield f"{'tokens':>19} {'share':>9} {'epochs':>9}  {SPLIT_TITLES[split]} data{until}"
        for key, source in zip(corpus_keys(stage.sources), stage.sources, strict=True):
            yield f"{source.tokens:19,} {source.weight:9.3%} {epochs[key]:9,.2f}  {source.prefix}"
            yield from _document_counts(source, stage.seq_length, plan, indent=41)


def _document_counts(source: SourcePlan, seq_length: int, plan: DataPlan, indent: int) -> list[str]:
    """The counts of a source's documents that are cut or skipped."""
    if not (any(source.losses) or (source.labels and plan.pack_impl != "packed")):
        return []
    cut, too_long, unanswered = source.losses
    text = (
        f"{len(range(*source.documents)):,} documents: {cut:,} cut to {seq_length + 1:,} tokens, "
        f"{too_long:,} skipped as too long"
    )
    if source.labels:
        text += f", {unanswered:,} skipped with no answer; labels from {source.labels}"
    return [" " * indent + text]
