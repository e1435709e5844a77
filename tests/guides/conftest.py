import os

import pytest

from tests.guides.page import run_page, start_here
from tests.support.harness import ROOT
from tests.support.installed import installed_wheel, without_checkout


@pytest.fixture
def follow(tmp_path, tmp_path_factory, monkeypatch):
    """Runs a page under docs/ with an installed wheel, and returns its `Transcript`.

    The page and the test share a working folder, which starts empty. Keywords in capitals are
    environment variables.
    """
    folder = tmp_path / "reader"
    folder.mkdir()
    monkeypatch.chdir(folder)

    def run(page, start=start_here, **variables):
        path = f"{installed_wheel(tmp_path_factory)}{os.pathsep}{os.environ['PATH']}"
        environment = without_checkout() | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""}
        return run_page(ROOT / "docs" / page, folder, environment | variables, start)

    return run
