"""deepy: GPT-NeoX's interface on today's PyTorch."""

import os


def print_rank_0(*message: object) -> None:
    """Print from the first process of the job only."""
    if os.environ.get("RANK", "0") == "0":
        print(*message, flush=True)
