"""Tokenize text into the .bin/.idx pairs that training reads. Run it again to resume."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from megatron.commands.data.preprocess import main

if __name__ == "__main__":
    main()
