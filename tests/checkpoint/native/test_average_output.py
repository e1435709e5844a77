"""`deepy checkpoints average` into a folder that is not empty."""

import shlex
from pathlib import Path

import pytest

from tests.preprocessing.commands import deepy, names_in, refused, snapshot

pytestmark = pytest.mark.usefixtures("in_scratch_folder")


def test_only_an_average_is_replaced_and_only_when_told(finished, unbroken):
    run = shlex.quote(str(finished[1]))
    average = "checkpoints average --output mean"
    deepy(f"{average} {run} --last 2")
    Path("mean/NOTES.txt").write_text("mine")
    first = snapshot("mean/global_step6")
    deepy(f"{average} {run} --last 2")
    assert snapshot("mean/global_step6") == first
    refused(f"{average} {run} --last 3", "holds another average.* --overwrite")
    refused(f"{average} mean --overwrite", "is part of the input")
    refused(f"{average} {run} --output {run} --overwrite", "is part of the input")
    other = shlex.quote(unbroken["save"])
    refused(f"{average} {other} --output {run} --overwrite", "the checkpoints of a run")
    deepy(f"{average} {run} --last 3 --overwrite")
    assert snapshot("mean/global_step6") != first
    deepy(f"{average} {run}/global_step2 {run}/global_step4 --overwrite")
    assert names_in("mean") == ["NOTES.txt", "global_step4", "latest"]
