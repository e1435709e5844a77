"""The settings that `deepy.py` read, for the script that it runs in this process.

A rank takes them in place of the config files, which its host may lack and a user may have edited.
"""

import time
from dataclasses import dataclass, field
from typing import Any

IMPORTED_AT = time.time()


@dataclass(frozen=True)
class LaunchArguments:
    arguments: list[str]
    """The command line that the settings came from."""
    values: dict[str, Any]
    origins: dict[str, str]
    forced: dict[str, Any] = field(default_factory=dict)
    """Values that hold even where the script builds its own config."""
    began: float = IMPORTED_AT
    """The time at which the command started. A restart does not change it."""
    saved_step: int = 0
    """The step of a checkpoint that the run is known to have saved before a restart or requeue."""


received: LaunchArguments | None = None
