"""Write a checkpoint as a folder for transformers, or as a GGUF file for llama.cpp."""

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


def local_path(text: str) -> Path:
    if is_url(text):
        raise argparse.ArgumentTypeError("expected a local path, not a URL; upload it afterwards")
    return Path(text)


def parse_arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--input_dir",
        help="a run's save folder or one of its steps (deepy's may be a URL), or a Hugging Face "
        "folder or model name (default: the run that --config_file describes)",
    )
    add(
        "--output_dir",
        type=local_path,
        required=True,
        help="the folder to write for transformers, or a file name ending in .gguf for llama.cpp",
    )
    add(
        "--config_file",
        nargs="+",
        default=[],
        help="the run's configs, for a checkpoint that does not describe its model or tokenizer",
    )
    add(
        "--plugins",
        nargs="+",
        help="modules or files that define the model's layers or family, if no config lists them",
    )
    add(
        "--step",
        type=step,
        help="the step to export (default: the latest). `all` writes every step, to "
        "OUTPUT_DIR/global_stepN or to NAME-global_stepN.gguf",
    )
    add(
        "--precision",
        choices=["auto", "fp16", "bf16", "fp32"],
        default="auto",
        help="the weights' dtype. auto (the default) is the dtype that the run computed in, or "
        "that a Hugging Face model is stored in. It is fp32 for an adapter, and where muP "
        "shrinks a zero-centered norm gain too far for 16 bits",
    )
    add(
        "--architecture",
        help="the Hugging Face family to write, such as neox, llama or qwen3 (default: the config "
        "key export_architecture if it fits the model, or else the first family that fits)",
    )
    add(
        "--lora",
        choices=["merged", "adapter", "base"],
        default="merged",
        help="what to write of a LoRA run: the model with its adapters merged in (the default), "
        "a PEFT adapter, or the frozen base model",
    )
    add("--no_save_tokenizer", action="store_true", help="write the model without its tokenizer")
    add(
        "--vocab-is-hf-tokenizer",
        action="store_true",
        help="read vocab_file as an HFTokenizer, whatever tokenizer_type says",
    )
    add("--pad-token-id", type=int, help="the padding token to record in the exported files")
    add(
        "--max_shard_mb",
        type=positive_int,
        default=5000,
        help="the largest size of one safetensors file, in MB (default: %(default)s)",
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
    from megatron.checkpoint.huggingface.export import ExportOptions
    from megatron.checkpoint.native.format import step_folders

    output = arguments.output_dir
    if is_gguf := output.suffix.lower() == ".gguf":
        from megatron.checkpoint.gguf.export import export
    else:
        from megatron.checkpoint.huggingface.export import export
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
            name = folder.name
            path = output.with_stem(f"{output.stem}-{name}") if is_gguf else output / name
            print(export(open_checkpoint(str(folder)), path, options), flush=True)
