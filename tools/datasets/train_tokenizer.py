"""Train a byte-level BPE tokenizer on JSON Lines, for tokenizer_type HFTokenizer."""

import sys
from itertools import chain
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from megatron.data.command_line import corpus_parser, positive_int, writing_output
from megatron.data.json_lines import input_files, read_texts
from megatron.files import replacing
from megatron.tokenizer import train_byte_level_bpe


def main() -> None:
    parser = corpus_parser(__doc__)
    parser.add_argument("--vocab-size", type=positive_int, required=True, help="at most this many")
    parser.add_argument("--output", type=Path, required=True, help="the tokenizer.json to write")
    arguments = parser.parse_args()
    with writing_output(arguments.output):
        paths = input_files(arguments.input)
        arguments.output.parent.mkdir(parents=True, exist_ok=True)
        texts = chain.from_iterable(
            read_texts(paths, key, arguments.max_line_mib) for key in arguments.jsonl_keys
        )
        tokenizer = train_byte_level_bpe(texts, arguments.vocab_size)
        with replacing(arguments.output) as scratch:
            scratch.write_text(tokenizer.to_str(pretty=True), encoding="utf-8")
    print(f"wrote {arguments.output}: {tokenizer.get_vocab_size():,} tokens")


if __name__ == "__main__":
    main()
