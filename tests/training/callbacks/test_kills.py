"""A seeded part of `benchmarks/reliability.py`."""

from benchmarks.kills import KillTrial
from benchmarks.watched_job import tiny_config


def test_a_job_that_is_killed_again_and_again_ends_as_the_unbroken_one(tmp_path):
    values = tiny_config(tmp_path) | {"num_gpus": 2, "zero_optimization": {"stage": 1}}
    outcome = KillTrial(seed=0).run(tmp_path, values, kills=4)
    assert (len(outcome.victims), len(set(outcome.phases))) == (2, 2)
    assert outcome.differences == []
