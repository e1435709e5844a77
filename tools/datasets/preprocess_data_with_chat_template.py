"""Tokenize conversations with a chat template, and write labels that score only the answers."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from megatron.commands.data.preprocess import main_chat

if __name__ == "__main__":
    main_chat()
