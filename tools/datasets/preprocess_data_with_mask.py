"""Tokenize text, and write labels that score only what follows a marker."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from megatron.commands.data.preprocess import main_masked

if __name__ == "__main__":
    main_masked()
