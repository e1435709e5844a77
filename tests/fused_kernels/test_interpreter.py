"""Triton chooses its interpreter when it is imported, so those tests get a process of their own."""

import os
import subprocess
import sys

import pytest

from tests.fused_kernels.cases import DEVICE
from tests.support.harness import ROOT


@pytest.mark.skipif(DEVICE == "cuda", reason="they have run natively")
@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_the_kernels_under_the_interpreter(marks):
    pytest.importorskip("triton")
    names = ["adamw", "block_kernels", "large_offsets", "rate_scale", "trials", "whole_model"]
    files = [f"tests/fused_kernels/test_{name}.py" for name in names]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-m", marks, *files],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "skipped" not in result.stdout.splitlines()[-1]
