"""Join token files, such as the shards of preprocess_data.py, into one."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from megatron.commands.data.token_files import merge_data

if __name__ == "__main__":
    merge_data()
