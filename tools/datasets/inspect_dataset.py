"""Show what token files hold: counts, a histogram of lengths, and documents."""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))

from megatron.commands.data.inspect import main

if __name__ == "__main__":
    main()
