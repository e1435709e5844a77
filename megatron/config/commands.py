"""Settings of `generate`, `predict`, `eval` and `bench`."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from megatron.config.section import LocalPath, Section

PromptSource = Literal["unconditional", "input-file", "interactive"]


class InferenceConfig(Section):
    """Generation and evaluation"""

    text_gen_type: PromptSource | None = None
    """Where `generate` gets its prompts: `input-file` reads `sample_input_file`, `interactive`
    reads standard input until it ends, and `unconditional` starts new documents. The default is
    `input-file` if that file is set, and otherwise `unconditional`."""
    sample_input_file: LocalPath | None = None
    """For `generate`, a UTF-8 file of prompts. For `predict`, a local file, folder or glob of
    records, in JSON Lines, JSON, CSV, TSV, Parquet or Arrow."""
    sample_output_file: LocalPath = "samples.txt"
    """The JSON Lines file that `generate` or `predict` writes. For `predict` the default is
    predictions.jsonl. Results of other weights or settings are replaced only with `--overwrite`."""
    prompt_end: Annotated[str, Field(min_length=1)] = "\n"
    """The text that separates prompts. Each prompt is stripped of surrounding white space, and
    empty prompts are dropped. A prompt gets the tokenizer's beginning token, but no end token."""
    num_samples: PositiveInt = 1
    """The number of texts that `text_gen_type: unconditional` generates. Each starts from the
    tokenizer's beginning token, or else from the end-of-document token."""
    maximum_tokens: PositiveInt = 64
    """The most tokens to generate after a prompt."""
    temperature: NonNegativeFloat = 0.0
    """Sampling divides the logits by this, before it applies `top_k` and then `top_p`. 0 leaves the
    logits as they are. Decoding is greedy when all three keys are 0."""
    top_k: NonNegativeInt = 0
    """Sample only among this many of the likeliest tokens, and any that tie with the last of them.
    0 means no limit."""
    top_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    """Sample only among the likeliest tokens, up to and including the token that takes their total
    probability past this value. 0 means no limit."""
    return_logits: bool = False
    """Add the field `logits` to each sample. It holds the logits of every new token, before the
    temperature is applied."""
    recompute: bool = False
    """Generate without a key/value cache, by running the whole text again for each token. A model
    always does so if a plugin's layer does not support `decoding`."""
    inference_batch_size: PositiveInt = 16
    """The number of sequences that a data-parallel rank generates or scores at a time. Lower it if
    memory runs out. In scoring, a sequence that is mostly a prefix shared with another sequence
    counts as a quarter."""
    inference_memory_gib: (
        NonNegativeFloat | Annotated[list[NonNegativeFloat], Field(min_length=1)] | None
    ) = None
    """A cap on the memory that counts as free on each GPU when deepy spreads a large model over
    several GPUs. Give one number, or a list with a number for each GPU of a host; the last number
    applies to the remaining GPUs. A config with its own pipeline is not spread."""
    eval_tasks: list[str] | None = None
    """The lm-eval tasks, groups or tags to score; shell wildcards work. `eval` defaults to lambada,
    piqa, hellaswag, winogrande, mathqa and triviaqa. If this is set, training also scores the tasks
    at each validation and at the end, and logs them as `validation/TASK_METRIC`."""
    eval_results_prefix: str = ""
    """A prefix for the name of `eval`'s results file, PREFIX_eval_results_MM-DD-YYYY-HH-MM-SS.json.
    It may include a folder."""
    eval_num_fewshot: NonNegativeInt | None = None
    """The number of solved examples before each question. The default is the task's own number, and
    a task that sets 0 always keeps it."""
    eval_limit: PositiveInt | None = None
    """Score only this many examples of each task. This keeps evaluation during training short."""
    eval_task_dir: LocalPath | None = None
    """A folder of your own lm-eval task files. A task file can run Python code, so use only files
    that you trust."""

    @property
    def prompt_source(self) -> PromptSource:
        return self.text_gen_type or ("input-file" if self.sample_input_file else "unconditional")


class BenchConfig(Section):
    """Benchmark"""

    bench_warmup_steps: NonNegativeInt = 3
    """The number of untimed steps that `deepy bench` runs first. The first step compiles the
    model."""
    bench_steps: PositiveInt = 10
    """The number of steps that `deepy bench` times."""
    bench_seconds: PositiveFloat | None = None
    """Time steps until they add up to this many seconds, instead of timing `bench_steps` steps."""
    bench_output: LocalPath | None = None
    """A file to which `deepy bench` writes its results as JSON."""
