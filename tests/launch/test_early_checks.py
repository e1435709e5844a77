"""The launcher's early checks leave alone what only the ranks can judge."""

import pytest

from megatron.config import LaunchConfig, ParallelConfig, Settings, build_section
from megatron.errors import UserError
from megatron.launch.cluster.hosts import Host, assign_slots, chosen
from megatron.launch.commands import COMMANDS
from megatron.launch.early_checks import check_early


def check(keys, command="train"):
    settings = Settings().updated(keys, "the test")
    launch = build_section(LaunchConfig, settings)
    hosts = chosen([Host("localhost")], launch)
    check_early(COMMANDS[command], settings, launch, hosts)
    return hosts, launch


@pytest.mark.parametrize("command", ["train", "doctor"])
def test_an_excluded_gpu_needs_the_hosts_device_count(tiny, command):
    hosts, launch = check(tiny | {"num_gpus": 2, "exclude": "localhost:0"}, command)
    assert assign_slots(hosts, [8], launch, ParallelConfig()) == [[1, 2]]


@pytest.mark.parametrize("key", ["save", "s3_path"])
def test_load_may_name_a_folder_that_the_run_has_yet_to_write(tiny, tmp_path, key):
    keys = tiny | {"save": str(tmp_path / "save"), "load": str(tmp_path / "new")}
    check(keys | {key: keys["load"]})
    with pytest.raises(UserError, match="there is no checkpoint"):
        check(keys)


def test_a_resume_does_not_need_its_first_load(tiny, tmp_path):
    keys = tiny | {"save": str(tmp_path / "save"), "load": str(tmp_path / "gone")}
    with pytest.raises(UserError, match="there is no checkpoint"):
        check(keys)
    (tmp_path / "save/global_step1").mkdir(parents=True)
    check(keys)
