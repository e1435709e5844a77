"""Settings of what a run reports, and where."""

from typing import Annotated, Any

from pydantic import NonNegativeInt, PlainSerializer, PositiveFloat, PositiveInt

from megatron.config.section import LocalPath, Section
from megatron.storage.credentials import HIDDEN

_FreeForm = Annotated[dict[str, Any], PlainSerializer(lambda given: dict.fromkeys(given, HIDDEN))]


class ReportingConfig(Section):
    """Logging"""

    log_interval: PositiveInt = 100
    """Steps between lines of the console and of `metrics.jsonl`."""
    neox_log_lines: bool = True
    """Print GPT-NeoX's long line before each short line when the output is not a terminal. Set it
    to false if no script parses your logs."""
    log_dir: LocalPath | None = None
    """Folder for `metrics.jsonl` and for copies of each host's console output."""
    peak_theoretical_tflops: PositiveFloat | None = None
    """One device's peak rate, for MFU. Known for common GPUs."""
    char_level_ppl: bool = False
    """Also report the perplexity per character of each evaluation."""
    log_layers: bool = False
    """Log each layer's update size, expert load and largest attention logit."""
    log_gradient_noise_scale: bool = False
    """Log the batch size above which a larger one saves few steps. It triples each logged step."""
    log_param_norm: bool = False
    """Report each parameter's norm."""
    log_grad_norm: bool = False
    """Report each gradient's norm."""
    log_grad_pct_zeros: bool = False
    """Report the percentage of zeros in each gradient."""
    log_optimizer_states: bool = False
    """Report the norm of each tensor of optimizer state."""
    tensorboard_dir: LocalPath | None = None
    """Folder for TensorBoard events and profiler traces."""
    use_wandb: bool = False
    """Report to Weights & Biases."""
    wandb_project: str = "neox"
    """The W&B project."""
    wandb_team: str | None = None
    """The W&B entity."""
    wandb_group: str | None = None
    """The W&B group."""
    wandb_run_name: str | None = None
    """The W&B run's name."""
    wandb_host: str | None = None
    """Address of a W&B server of your own."""
    wandb_init_all_ranks: bool = False
    """Open a W&B run on every rank, so that each reports its system metrics."""
    use_comet: bool = False
    """Report to Comet."""
    comet_workspace: str | None = None
    """The Comet workspace."""
    comet_project: str | None = None
    """The Comet project."""
    comet_experiment_name: str | None = None
    """The Comet experiment's name."""
    comet_tags: list[str] = []
    """Tags of the Comet experiment."""
    comet_others: _FreeForm = {}
    """More values to record with the Comet experiment. Nothing else is given them."""
    profile: bool = False
    """Write a PyTorch profiler trace for each rank."""
    profile_step_start: NonNegativeInt = 10
    """The first step to profile."""
    profile_step_stop: NonNegativeInt = 12
    """The last step to profile."""
    memory_profiling: bool = False
    """Record CUDA allocations, and write a snapshot after `profile_step_stop`."""
    memory_profiling_path: LocalPath | None = None
    """Folder for that snapshot."""
