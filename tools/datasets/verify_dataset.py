"""Read token files whole: check the index, the checksum and, given a tokenizer, the ids."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from megatron.commands.data.token_files import verify_data

if __name__ == "__main__":
    verify_data()
