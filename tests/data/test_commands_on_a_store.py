"""The `deepy` command on token files in a real S3 server."""

import json
import shutil
import time

import pytest

from megatron.commands.data import token_files
from tests.data.test_changed_files import DOCUMENTS, write_pair
from tests.data.test_formats import write_datatrove
from tests.support.harness import column, read_metrics, run_script, train, write_config
from tests.support.s3 import SECRET_KEY


def test_inspect_and_verify_say_what_they_say_of_a_disk(s3, capsys):
    write_pair(s3.path / "a", DOCUMENTS, has_record=True)
    write_datatrove(s3.path / "b.ds", DOCUMENTS, 4, "gpt2|4", lambda ids: ids > 9)
    said = []
    for root in (s3.url, str(s3.path)):
        token_files.inspect_data([root, "--show", "-1"])
        token_files.verify_data([f"{root}/*"])
        said.append(capsys.readouterr().out.replace(root, "ROOT"))
    assert said[0] == said[1] and "the checksum matches" in said[0] and "ok ROOT/b.ds" in said[0]


@pytest.mark.slow
def test_a_run_from_disk_goes_on_from_a_store_that_is_down_for_a_while(s3, tiny, tmp_path):
    expected = column(train(tiny | {"log_dir": str(tmp_path / "unbroken")}), "loss")
    values = tiny | {"save": str(tmp_path / "save"), "checkpoint_factor": 100}
    train(values | {"exit_interval": 4})
    for ending in (".bin", ".idx"):
        shutil.copy(tiny["data_path"] + ending, s3.path)
    values |= {"data_path": f"{s3.url}/text", "model_parallel_size": 2, "hang_timeout": 4}
    config, ranges = write_config(tmp_path / "run.yml", values), []

    def outage(request):
        """It begins after the request for the fingerprint, with that for the first batches."""
        if request.range and request.path.endswith(".bin"):
            ranges.append(time.monotonic())
        return "503" if len(ranges) > 1 and time.monotonic() < ranges[1] + 15 else None

    s3.proxy.fault = outage
    result = run_script("deepy.py", "train", config)
    said = result.stdout + result.stderr
    assert result.returncode == 0 and "restart" not in said, said
    assert f"waiting for {s3.url}/text.bin" in said or f"request for {s3.url}/text.bin" in said
    assert column(read_metrics(values["log_dir"]), "loss") == pytest.approx(expected, rel=1e-4)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert not any(SECRET_KEY.encode() in path.read_bytes() for path in files)


@pytest.mark.slow
def test_init_and_text_take_a_folder_in_a_store(s3, tmp_path):
    for name in "ab":
        write_pair(s3.path / name, DOCUMENTS + (name == "b"), has_record=True)
    config = tmp_path / "run.yml"
    result = run_script("deepy.py", "init", "--data", s3.url, "--size", "1M", "--output", config)
    assert result.returncode == 0, result.stderr
    result = run_script("deepy.py", "text", config, "--step", 1, "--json")
    prefixes = {json.loads(line)["prefix"] for line in result.stdout.splitlines()}
    assert prefixes == {f"{s3.url}/a", f"{s3.url}/b"}, result.stderr
    result = run_script("deepy.py", "train", config, "--set", "train_data_paths=[s3://k:pw9@b/a]")
    assert result.returncode and "must not hold a password" in result.stderr
    assert "pw9" not in result.stdout + result.stderr
