"""`deepy doctor`."""

import platform
import re
from dataclasses import replace

import torch

from megatron.diagnostics.doctor import RankReport, findings
from tests.support.harness import run_script


def test_this_machine_without_a_config(tmp_path):
    result = run_script("deepy.py", "doctor", "--set", "save=new/folder", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    rows = dict(re.findall(r"^(.{17}) (.*)", result.stdout, re.MULTILINE))
    rows = {topic.strip(): text for topic, text in rows.items()}
    assert rows["system"].endswith(platform.release())
    assert f"torch {torch.__version__.partition('+')[0]}" in rows["packages"]
    assert "GiB free" in rows["save"]
    assert re.fullmatch(r"rank \d+ on .*%.*", rows["slowest rank"])
    assert torch.cuda.is_available() or "GB/s of bus bandwidth" in rows["all-reduce"]
    assert list(tmp_path.iterdir()) == []


def test_what_is_amiss_is_warned_of_with_its_host():
    sound = RankReport("a", {"system": "Linux 5.10.0-8"}, {"save": 2**40}, 1e14)
    old = RankReport("b", {"system": "Linux 5.4.0-42"}, {"save": 2**20}, 1e14)
    reports = [sound, sound, old, replace(sound, host="c", flops=5e13)]

    def warnings(reports):
        return [line for line in findings(reports, "") if line.startswith("warning: ")]

    assert warnings([sound, sound]) == []
    assert warnings(reports) == [
        "warning: the hosts differ in system",
        "warning: b is short of disk space: save",
        "warning: rank 3 on c is slow, and every step waits for the slowest rank",
        "warning: Linux before 5.5 can hang distributed jobs; update it on b",
    ]
