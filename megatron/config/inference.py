"""Settings of generation and of benchmark evaluation."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from megatron.config.section import Section


class InferenceConfig(Section):
    """Generation and evaluation"""

    text_gen_type: Literal["unconditional", "input-file", "interactive"] | None = None
    """Where prompts come from. By default `sample_input_file` if it is set, else nowhere."""
    sample_input_file: str | None = None
    """A file of prompts."""
    sample_output_file: str = "samples.txt"
    """Receives one JSON object for each sample."""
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
    eval_tasks: list[str] | None = None
    """`lm-eval` tasks for `eval.py`. Training also runs them at each validation."""
    eval_results_prefix: str = ""
    """The start of the results file's name."""
