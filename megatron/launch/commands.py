"""The subcommands of `deepy`. Each is one entry, and is imported only when it runs.

`deepy --help` reads this file, so it imports the config types only where it uses them.
"""

import io
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from megatron.launch import flags
from megatron.launch.rank import as_rank, run_script, set_arguments
from megatron.runtime.launch_arguments import LaunchArguments
from megatron.storage.outputs import OVERWRITE_FLAG

if TYPE_CHECKING:
    from megatron.config import Settings


@dataclass(frozen=True)
class Command:
    """A command that takes config files."""

    summary: str
    function: str
    """`module:name`, called with the settings, and with the options as keywords."""
    details: str = ""
    """The sentences that follow the summary in the command's own help."""
    options: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    """The command's own flags, with their `add_argument` keywords."""
    on_ranks: bool = True
    """Whether it runs on every rank, or else in the launcher's own process."""
    checked_by: str | None = None
    """`module:name` of a check that rank 0 runs first, for errors that would come late."""
    before_launch: str | None = None
    """`module:name` of work in the launcher, which returns whether the ranks are still needed."""
    runs_steps: bool = False
    """Whether its ranks take training steps, for which they import PyTorch's compiler."""
    trains: bool = False
    """Whether it writes to `save` and `log_dir`."""
    needs_model: bool = True
    needs_data: bool = False
    reads_load: bool = False
    """Whether it always needs the checkpoint that `load` names."""
    checks_own_config: bool = False
    """Whether its flags may add keys, without which the config is not whole."""
    cpu_ranks: int = 1
    """The fewest ranks that it is given by default, where no GPUs set the number."""

    @property
    def description(self) -> str:
        return f"{self.summary[0].upper()}{self.summary[1:]}. {self.details}".strip()

    @property
    def modules(self) -> list[str]:
        """What a fork server imports for the command's ranks."""
        own = [name.partition(":")[0] for name in (self.function, self.checked_by) if name]
        return own + ["torch.distributed.pipelining"] * self.runs_steps  # with the compiler, FSDP

    def check(self, settings: "Settings") -> None:
        if self.checked_by:
            resolve_name(self.checked_by)(settings)

    def run(self, settings: "Settings", options: Mapping[str, Any]) -> None:
        from megatron.config.launch import RankInfo

        if isinstance(sys.stdout, io.TextIOWrapper):  # a model writes what the locale may lack
            sys.stdout.reconfigure(errors="replace")
        settings.load_plugins()
        if RankInfo.from_environment().rank == 0:
            self.check(settings)
        resolve_name(self.function)(settings, **options)

    def main(
        self,
        input_args: Sequence[str] | None = None,
        overwrite_values: Mapping[str, Any] | None = None,
    ) -> None:
        """Run the command as one rank. `train.py` and similar scripts call this."""
        from megatron.config.parsing.command_line import changed_by_script, parse_settings

        words = list(sys.argv[1:] if input_args is None else input_args)
        options = {}
        if OVERWRITE_FLAG in self.options and OVERWRITE_FLAG in words:
            words, options = [word for word in words if word != OVERWRITE_FLAG], {"overwrite": True}
        with as_rank():
            self.run(changed_by_script(parse_settings(words), overwrite_values), options)


@dataclass(frozen=True)
class Tool:
    """A command with flags of its own and no config. It runs in the launcher's process."""

    summary: str
    main: str
    """`module:name`, called with the words after the command's name."""


USERS_SCRIPT = Command("run your own script on every rank", function="", trains=True)
COMMANDS = {
    "train": Command(
        "train or fine-tune a model, or resume a run",
        "megatron.training.loop:train",
        details="If the folder `save` holds a checkpoint of the run, training resumes from it.",
        checked_by="megatron.commands.scripts:check_training",
        runs_steps=True,
        trains=True,
        needs_data=True,
        reads_load=True,
    ),
    "generate": Command(
        "generate text with a trained model",
        "megatron.inference.generation:generate",
        details="The key `load` names the model. -i names a file of prompts, and -o the output.",
        options=flags.WRITES,
        reads_load=True,
    ),
    "predict": Command(
        "classify, score or embed each text in a file",
        "megatron.inference.prediction:predict",
        details="The key `load` names the model. -i names the file of texts, and -o the output.",
        options=flags.WRITES,
        reads_load=True,
    ),
    "eval": Command(
        "score a model on lm-evaluation-harness tasks",
        "megatron.commands.scripts:evaluate_and_log",
        details="The key `load` names the model, and --eval_tasks the tasks.",
        options=flags.WRITES,
        reads_load=True,
    ),
    "bench": Command(
        "measure the speed and memory of a training step",
        "megatron.diagnostics.benchmark:benchmark",
        details="If the config names no data, the steps use synthetic tokens.",
        options=flags.WRITES,
        runs_steps=True,
    ),
    "text": Command(
        "print the text that one step trains on",
        "megatron.commands.text:print_step",
        options=flags.TEXT,
        on_ranks=False,
    ),
    "plan": Command(
        "estimate memory and speed, and choose a parallel layout",
        "megatron.commands.plan:print_plan",
        details="This also checks the config. It needs no data and no GPU.",
        options=flags.PLAN,
        on_ranks=False,
    ),
    "verify": Command(
        "check that a layout or a plugin gives correct gradients",
        "megatron.diagnostics.verification:verify",
        details="It compares a few steps on the config's layout with the same steps in one "
        "process. If the config uses a plugin's component, it runs the checks for plugins instead. "
        "The comparison turns off warm-up and attention dropout, uses AdamW in place of 8-bit "
        "Adam, and saves nothing. If the config names no data, it uses synthetic tokens.",
        before_launch="megatron.diagnostics.conformance.command:run_if_wanted",
        options=flags.VERIFY,
        runs_steps=True,
    ),
    "sweep": Command(
        "train many settings and rank them",
        "megatron.sweep.command:sweep",
        details="The runs form a grid, a list or a search. A sweep over model sizes also fits a "
        "scaling law. Run the same command again to continue an interrupted sweep.",
        options=flags.SWEEP,
        on_ranks=False,
        checks_own_config=True,
    ),
    "coord-check": Command(
        "check that muP keeps activations stable as a model grows",
        "megatron.diagnostics.coordinate_check.command:coordinate_check",
        details="It trains small models of several widths and depths, and needs no data.",
        options=flags.COORD_CHECK,
        on_ranks=False,
    ),
    "doctor": Command(
        "check the hosts: versions, GPUs, disks and network",
        "megatron.diagnostics.doctor:doctor",
        details="It starts the same ranks as training would, with or without a config, and times "
        "an all-reduce and each rank's matmuls. It warns of hosts that differ, a rank below four "
        "fifths of the median speed, less than 5 GiB of free disk, Linux before 5.5, and Slurm "
        "tasks that each see only one GPU.",
        needs_model=False,
        cpu_ranks=2,
    ),
}
_DATA = "megatron.commands.data"
TOOLS = {
    "init": Tool("write a training config for your data", "megatron.commands.init.command:main"),
    "configs": Tool(
        "list or print the configs that come with deepy", "megatron.commands.configs:main"
    ),
    "train-tokenizer": Tool("train a tokenizer on your text", f"{_DATA}.train_tokenizer:main"),
    "preprocess": Tool("tokenize text into token files", f"{_DATA}.preprocess:main"),
    "preprocess-chat": Tool(
        "tokenize conversations for instruction tuning", f"{_DATA}.preprocess:main_chat"
    ),
    "preprocess-masked": Tool(
        "tokenize text, to train only on what follows a marker", f"{_DATA}.preprocess:main_masked"
    ),
    "prepare-data": Tool("download and tokenize a public corpus", f"{_DATA}.prepare:main"),
    "merge-data": Tool("join token files into one", f"{_DATA}.token_files:merge_data"),
    "inspect-data": Tool(
        "show the size and text of token files", f"{_DATA}.token_files:inspect_data"
    ),
    "verify-data": Tool("check token files for corruption", f"{_DATA}.token_files:verify_data"),
    "report": Tool("plot the logs of runs on one HTML page", "megatron.commands.report:main"),
    "checkpoints": Tool(
        "list, verify or average checkpoints", "megatron.commands.checkpoints:main"
    ),
    "export": Tool(
        "convert a checkpoint for transformers or llama.cpp", "megatron.commands.export:main"
    ),
}
GROUPS = {
    "A first run, in order": ["train-tokenizer", "preprocess", "init", "train", "generate"],
    "After training": ["report", "eval", "predict", "export", "checkpoints"],
    "Choosing settings": ["configs", "plan", "bench", "sweep", "coord-check"],
    "Finding a problem": ["doctor", "verify", "text", "inspect-data", "verify-data"],
    "More ways to prepare data": [
        "preprocess-chat",
        "preprocess-masked",
        "prepare-data",
        "merge-data",
    ],
}
"""The headings of `deepy --help`, each with its commands."""


def run_command(command: str, given: LaunchArguments, options: Mapping[str, Any]) -> None:
    """Run a built-in command, or the script at an absolute path, in this process."""
    if Path(command).is_absolute():
        run_script(command, given)
    else:
        from megatron.config import Settings

        set_arguments(command, given)
        COMMANDS[command].run(Settings(given.values, given.origins), options)
