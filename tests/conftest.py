import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def neox_dir():
    """GPT-NeoX's shipped configs, its key list and runs that it made."""
    if not os.environ.get("DEEPY_NEOX_DIR"):
        pytest.skip("DEEPY_NEOX_DIR does not name the folder of GPT-NeoX reference files")
    return Path(os.environ["DEEPY_NEOX_DIR"]).resolve()
