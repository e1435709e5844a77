"""Settings of `generate`, `predict`, `eval` and `bench`."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from megatron.config.section import LocalPath, Section

PromptSource = Literal["unconditional", "input-file", "interactive"]


class InferenceConfig(Section):
    """Generation and evaluation"""

    text_gen_type: PromptSource | None = None
    """Where prompts come from. By default `sample_input_file` if it is set, else nowhere."""
    sample_input_file: LocalPath | None = None
    """A file of prompts or, for `predict`, of examples."""
    sample_output_file: LocalPath = "samples.txt"
    """Receives one JSON object for each sample. For `predict` the default is predictions.jsonl."""
    prompt_end: Annotated[str, Field(min_length=1)] = "\n"
    """The text that ends a prompt."""
    num_samples: PositiveInt = 1
    """Number of unconditional samples."""
    maximum_tokens: PositiveInt = 64
    """The most tokens to add to a prompt."""
    temperature: NonNegativeFloat = 0.0
    """Logits are divided by this. Decoding is greedy when it, `top_k` and `top_p` are all 0."""
    top_k: NonNegativeInt = 0
    """Sample among this many likeliest tokens. 0 is no limit."""
    top_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Sample among the likeliest tokens that make up this much probability. 0 is no limit."""
    return_logits: bool = False
    """Add each new token's logits to the output."""
    recompute: bool = False
    """Generate without a key/value cache."""
    inference_batch_size: PositiveInt = 16
    """The most sequences that a data rank generates or scores at a time."""
    inference_memory_gib: (
        NonNegativeFloat | Annotated[list[NonNegativeFloat], Field(min_length=1)] | None
    ) = None
    """The most to count as free on each device of a host, when the weights are spread."""
    eval_tasks: list[str] | None = None
    """`lm-eval` tasks for `eval.py`. Training also runs them at each validation."""
    eval_results_prefix: str = ""
    """The start of the results file's name."""
    eval_num_fewshot: NonNegativeInt | None = None
    """Solved examples to put before each question. By default the task's own number."""
    eval_limit: PositiveInt | None = None
    """Score only this many examples of each task, instead of all."""
    eval_task_dir: LocalPath | None = None
    """A folder of your own `lm-eval` task files."""

    @property
    def prompt_source(self) -> PromptSource:
        return self.text_gen_type or ("input-file" if self.sample_input_file else "unconditional")


class BenchConfig(Section):
    """Benchmark"""

    bench_warmup_steps: NonNegativeInt = 3
    """Steps before the timed ones. The first compiles."""
    bench_steps: PositiveInt = 10
    """Steps to time."""
    bench_seconds: PositiveFloat | None = None
    """Time steps until they add up to this long, in place of `bench_steps`."""
    bench_output: LocalPath | None = None
    """A file that receives the results as JSON."""
