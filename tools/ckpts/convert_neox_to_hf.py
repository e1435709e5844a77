"""`deepy export`, under GPT-NeoX's name for it."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from megatron.commands.export import main

if __name__ == "__main__":
    main()
