"""The pipeline's keys, which are a part of `ParallelConfig`."""

import re
from dataclasses import dataclass
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt, field_validator

from megatron.config.model import ModelConfig
from megatron.config.section import Section, require

ScheduleName = Literal["1f1b", "gpipe", "interleaved", "zero_bubble", "zbv", "dualpipev"]
_FIXED_CHUNKS = {"1f1b": 1, "gpipe": 1, "zbv": 2, "dualpipev": 2}
_PARTITION_METHODS = ("cost", "parameters", "uniform")
# GPT-NeoX's classes for the embedding, a block and the output layer.
_LAYER_CLASSES = ("EmbeddingPipe", "ParallelTransformerLayerPipe", "ParallelLinearPipe")


@dataclass(frozen=True)
class Stages:
    """A pipeline's stages, each a range of layers. A rank's stages are its chunks."""

    schedule: ScheduleName = "1f1b"
    ranks: int = 1
    chunks: int = 1

    @property
    def count(self) -> int:
        return self.ranks * self.chunks

    @property
    def folded(self) -> bool:
        """Whether the stages run down the ranks and back, so the first rank has the last one."""
        return self.schedule in ("zbv", "dualpipev")

    @property
    def splits_backward(self) -> bool:
        """Whether weight gradients are deferred, to fill the bubble."""
        return self.folded or self.schedule == "zero_bubble"

    def rank_of(self, stage: int) -> int:
        return min(stage, self.count - 1 - stage) if self.folded else stage % self.ranks

    def of_rank(self, rank: int) -> list[int]:
        return [stage for stage in range(self.count) if self.rank_of(stage) == rank]


class PipelineConfig(Section):
    pipe_parallel_size: NonNegativeInt = 0
    """Number of pipeline ranks, at most `num_layers`. 0 and 1 both mean no pipeline."""
    pipeline_schedule: ScheduleName = "1f1b"
    """The order in which the pipeline runs the micro-batches. `zero_bubble`, `zbv` and `dualpipev`
    need ZeRO stage 0 or 1."""
    pipeline_chunks: PositiveInt | None = None
    """Number of stages on each rank under `interleaved` and `zero_bubble`, by default 2. A pipeline
    has at most `num_layers` + 2 stages, or `num_layers` with `pos_emb: rpe`."""
    pipe_partition_method: str = "cost"
    """What to balance over the pipeline ranks: FLOPs (`cost`), weights (`parameters`) or layers
    (`uniform`), each including the embedding and the output layer. `type:REGEX` counts the layers
    whose GPT-NeoX class name matches, in any letter case: `EmbeddingPipe`,
    `ParallelTransformerLayerPipe` or `ParallelLinearPipe`. GPT-NeoX's default is equivalent to
    `type:transformer`."""
    pipeline_blocks: list[PositiveInt] | None = None
    """The number of blocks in each stage, which must sum to `num_layers`. It overrides
    `pipe_partition_method`."""

    @field_validator("pipe_partition_method")
    @classmethod
    def _check_method(cls, method: str) -> str:
        if method.lower() in _PARTITION_METHODS:
            return method.lower()
        require(
            method.lower().startswith("type:"),
            f"use {', '.join(_PARTITION_METHODS)} or type:REGEX",
        )
        require(any(layers_matching(method)), f"it matches none of {', '.join(_LAYER_CLASSES)}")
        return method

    @property
    def pipe(self) -> int:
        return max(self.pipe_parallel_size, 1)

    @property
    def stages(self) -> Stages:
        if self.pipe == 1:
            return Stages()
        chunks = _FIXED_CHUNKS.get(self.pipeline_schedule) or self.pipeline_chunks or 2
        return Stages(self.pipeline_schedule, self.pipe, chunks)

    def check_stages(self, model: ModelConfig) -> None:
        stages = self.stages
        require(
            self.pipe <= model.num_layers,
            f"pipe_parallel_size ({self.pipe}) exceeds num_layers ({model.num_layers})",
        )
        require(
            self.pipe == 1 or self.pipeline_chunks in (None, stages.chunks),
            f"pipeline_schedule {stages.schedule} needs pipeline_chunks: {stages.chunks}. "
            "Remove that key, or use interleaved or zero_bubble.",
        )
        blocks = self.pipeline_blocks if self.pipe > 1 else None
        require(
            not blocks or (len(blocks), sum(blocks)) == (stages.count, model.num_layers),
            f"pipeline_blocks needs {stages.count} entries, one for each stage, that sum to "
            f"num_layers ({model.num_layers})",
        )
        most = model.num_layers + 2 * (1 - fewest_blocks_at_an_end(model))
        require(
            stages.count <= most,
            f"pipe_parallel_size ({self.pipe}) x pipeline_chunks ({stages.chunks} under "
            f"pipeline_schedule {stages.schedule}) is {stages.count} stages, but num_layers "
            f"({model.num_layers}) allows {most} at most",
        )


def fewest_blocks_at_an_end(model: ModelConfig) -> int:
    """The fewest blocks in an end stage: 0, unless every rank must use an `rpe` table."""
    return int(model.pos_emb == "rpe")


def layers_matching(method: str) -> list[bool]:
    """Whether `type:REGEX` counts the embedding, a block and the head."""
    try:
        pattern = re.compile(method.partition(":")[2], re.IGNORECASE)
    except re.error as error:
        raise ValueError(f"this is not a valid regular expression: {error}") from None
    return [bool(pattern.search(name)) for name in _LAYER_CLASSES]
