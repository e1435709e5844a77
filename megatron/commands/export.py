"""Write a deepy, GPT-NeoX or Hugging Face checkpoint as a folder that transformers loads."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from megatron.commands.arguments import positive_int, writing_output
from megatron.config import CheckpointConfig, Settings, build_section, read_files
from megatron.config.plugins import PLUGINS
from megatron.errors import UserError
from megatron.storage.outputs import add_overwrite_flag
from megatron.storage.paths import is_url, locate


def step(text: str) -> int | str:
    return text if text == "all" else int(text)


def local_folder(text: str) -> Path:
    if is_url(text):
        raise argparse.ArgumentTypeError("expected a folder here, not a URL; upload it afterwards")
    return Path(text)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--input_dir",
        help="a step's or a run's folder, or a Hugging Face model (default: the run that "
        "--config_file describes)",
    )
    add("--output_dir", type=local_folder, required=True, help="new, empty, or this same export")
    add("--config_file", nargs="+", default=[], help="needed where the checkpoint has no config")
    add("--plugins", nargs="+", help="modules or files that define its layers or its family")
    add("--step", type=step, help="a step of the run, or `all` (default: the latest)")
    add(
        "--precision",
        choices=["auto", "fp16", "bf16", "fp32"],
        default="auto",
        help="auto is what the run computed in, or what a Hugging Face model is stored in",
    )
    add("--architecture", help="such as neox, llama or mistral (default: the first that fits)")
    add(
        "--lora",
        choices=["merged", "adapter", "base"],
        default="merged",
        help="of a LoRA run: the merged model (default), a PEFT adapter, or the frozen model",
    )
    add("--no_save_tokenizer", action="store_true", help="write the model alone")
    add(
        "--vocab-is-hf-tokenizer",
        action="store_true",
        help="read vocab_file as an HFTokenizer, whatever tokenizer_type says",
    )
    add("--pad-token-id", type=int, help="the id of the padding token")
    add(
        "--max_shard_mb",
        type=positive_int,
        default=5000,
        help="the size of a weights file (default: %(default)s)",
    )
    add_overwrite_flag(parser)
    return parser.parse_args(argv)


def _run_of(settings: Settings, whole: bool) -> str:
    """The step that `eval` and `generate` would take for this config, or its `whole` run."""
    from megatron.checkpoint import starting_point
    from megatron.inference.loading import choose_run

    found = starting_point(build_section(CheckpointConfig, choose_run(settings)[0]))
    if not found:
        raise UserError("name a checkpoint with --input_dir, or a run's config with --config_file")
    return str(locate(found.location).parent) if whole else found.location


def main(argv: Sequence[str] | None = None) -> None:
    arguments = parse_arguments(argv)
    # These load PyTorch, which --help and a mistyped flag need not wait for.
    from megatron.checkpoint import open_checkpoint
    from megatron.checkpoint.huggingface.export import ExportOptions, export
    from megatron.checkpoint.native.format import step_folders

    output = arguments.output_dir
    with writing_output(output):
        flags = {PLUGINS: arguments.plugins} if arguments.plugins else {}
        overriding = Settings().updated(flags, "the command line")
        settings = read_files(arguments.config_file, overriding=overriding)
        source = arguments.input_dir or _run_of(settings, whole=arguments.step is not None)
        options = ExportOptions(
            settings=settings,
            architecture=arguments.architecture,
            precision=None if arguments.precision == "auto" else arguments.precision,
            save_tokenizer=not arguments.no_save_tokenizer,
            vocab_is_hf_tokenizer=arguments.vocab_is_hf_tokenizer,
            pad_token_id=arguments.pad_token_id,
            max_shard_bytes=arguments.max_shard_mb * 10**6,
            lora=arguments.lora,
            overwrite=arguments.overwrite,
        )
        if arguments.step != "all":
            print(export(open_checkpoint(source, arguments.step), output, options))
            return
        if not (steps := step_folders(locate(source)).values()):
            raise UserError(f"{source} holds no global_step folders. Name the run's save folder.")
        for folder in steps:
            print(export(open_checkpoint(str(folder)), output / folder.name, options), flush=True)
