"""Show what token files hold: counts, a histogram of lengths, and documents."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from megatron.commands.data.token_files import inspect_data

if __name__ == "__main__":
    inspect_data()
