"""The rule that tells a name on the Hugging Face Hub from a local path."""

import re
from pathlib import Path

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(@[\w./-]+)?")


def is_hub_name(location: str) -> bool:
    # Under a folder that exists here, `owner/name` is a mistyped path.
    return bool(_HUB_NAME.fullmatch(location)) and not Path(location.partition("/")[0]).exists()
