"""Settings of what a run reports, and where."""

from typing import Annotated, Any

from pydantic import NonNegativeInt, PlainSerializer, PositiveFloat, PositiveInt

from megatron.config.section import LocalPath, Section
from megatron.storage.credentials import HIDDEN

_FreeForm = Annotated[dict[str, Any], PlainSerializer(lambda given: dict.fromkeys(given, HIDDEN))]


class ReportingConfig(Section):
    """Logging"""

    log_interval: PositiveInt = 100
    """The number of steps between lines on the console and in `metrics.jsonl`."""
    neox_log_lines: bool = True
    """When the output is not a terminal, print GPT-NeoX's long line before each step and validation
    line. Turn this off if no script parses your logs."""
    log_dir: LocalPath | None = None
    """The folder for `metrics.jsonl` and for each rank's output."""
    peak_theoretical_tflops: PositiveFloat | None = None
    """One device's peak TFLOPS, from which MFU is computed. deepy knows the value for Trainium, and
    for common GPUs in 16-bit precision."""
    char_level_ppl: bool = False
    """Also report each evaluation's perplexity per character. The tokens per character are measured
    on its first 256 samples."""
    log_layers: bool = False
    """Log each layer's update size, expert load and largest attention logit. Logged steps then
    repeat the query-key matmul. The update size of a large matrix is measured on a sample of its
    rows."""
    log_gradient_noise_scale: bool = False
    """Log `gradient_noise_scale`, the batch size above which a larger batch saves few steps. Each
    logged step takes three times as long. It does not work with `engine: deepspeed`, or with tasks
    that train on packed examples. A router's auxiliary losses count twice in the estimate."""
    log_param_norm: bool = False
    """Send each parameter's norm to the trackers, as `parameter_norms/NAME`."""
    log_grad_norm: bool = False
    """Send each gradient's norm to the trackers, as `gradient_norms/NAME`."""
    log_grad_pct_zeros: bool = False
    """Send each gradient's percentage of zeros to the trackers, as `pct_grad_zeros/NAME`."""
    log_optimizer_states: bool = False
    """Send the norm of each optimizer state tensor to the trackers, as
    `optimizer_state_norms/NAME_KEY`."""
    tensorboard_dir: LocalPath | None = None
    """The folder for TensorBoard events. Setting it turns TensorBoard logging on."""
    use_wandb: bool = False
    """Log to Weights & Biases."""
    wandb_project: str = "neox"
    """The W&B project."""
    wandb_team: str | None = None
    """The W&B entity."""
    wandb_group: str | None = None
    """The W&B group."""
    wandb_run_name: str | None = None
    """The W&B run's name."""
    wandb_host: str | None = None
    """The address of your own W&B server."""
    wandb_init_all_ranks: bool = False
    """Open a W&B run on every rank, so that each reports its system metrics."""
    use_comet: bool = False
    """Log to Comet."""
    comet_workspace: str | None = None
    """The Comet workspace."""
    comet_project: str | None = None
    """The Comet project."""
    comet_experiment_name: str | None = None
    """The Comet experiment's name."""
    comet_tags: list[str] = []
    """Tags of the Comet experiment."""
    comet_others: _FreeForm = {}
    """More values to record with the Comet experiment. They are never stored in checkpoints or
    logs."""
    profile: bool = False
    """Write a PyTorch profiler trace `rank<N>.pt.trace.json` for each rank, and each operator's
    shapes and time to `rank<N>.operators.json`. They go to `tensorboard_dir`, or else `log_dir`."""
    profile_step_start: NonNegativeInt = 10
    """The first step to profile."""
    profile_step_stop: NonNegativeInt = 12
    """The last step to profile."""
    memory_profiling: bool = False
    """Record CUDA allocations, and write a snapshot after `profile_step_stop`, or when the run
    fails before that step."""
    memory_profiling_path: LocalPath | None = None
    """The folder for the snapshot of `memory_profiling`. The default is `log_dir`."""
