"""Join token files, such as the shards of preprocess_data.py, into one."""

import argparse
from collections.abc import Sequence

from megatron.commands.arguments import writing_output
from megatron.preprocessing.merge import choose_inputs, merge
from megatron.storage.outputs import add_overwrite_flag


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--input", required=True, nargs="+", help="folders, prefixes or globs")
    parser.add_argument("--output-prefix", required=True, help="writes PREFIX.bin and .idx")
    add_overwrite_flag(parser)
    arguments = parser.parse_args(argv)
    with writing_output(arguments.output_prefix):
        reasons = choose_inputs(arguments.input, arguments.output_prefix)
        prefixes = [prefix for prefix, reason in reasons.items() if not reason]
        counts, record = merge(prefixes, arguments.output_prefix, arguments.overwrite)
    for prefix, reason in reasons.items():
        if reason:
            print(f"skipped {prefix}: {reason}")
    print(
        f"wrote {arguments.output_prefix}.bin and .idx from {len(prefixes):,} files: "
        f"{counts.documents:,} documents, {counts.tokens:,} tokens"
    )
    if record is None:
        print("it has no record of its tokenizer, since an input has none")
