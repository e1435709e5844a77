"""Starting ranks is slow, so one set of them runs a case under each schedule."""

from tests.support.harness import run_ranks

WHOLE_BACKWARD = ["gpipe", "1f1b", "interleaved"]
SPLIT_BACKWARD = ["zero_bubble", "zbv", "dualpipev"]
SCHEDULES = WHOLE_BACKWARD + SPLIT_BACKWARD


def _each(function, values, schedules):
    return [function(values | {"pipeline_schedule": schedule}) for schedule in schedules]


def by_schedule(function, values, schedules=SCHEDULES):
    """For each schedule, each rank's `function(values)`."""
    answers = run_ranks(values["num_gpus"], _each, function, values, schedules)
    return dict(zip(schedules, map(list, zip(*answers, strict=True)), strict=True))
