"""Train a byte-level BPE tokenizer, for tokenizer_type HFTokenizer."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from megatron.commands.data.train_tokenizer import main

if __name__ == "__main__":
    main()
