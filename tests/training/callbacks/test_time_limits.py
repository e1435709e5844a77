from types import SimpleNamespace

import pytest

from megatron.config import CheckpointConfig, LaunchConfig
from megatron.training.callbacks import preemption


@pytest.mark.parametrize(
    ("minutes", "saves", "has_save_interval", "expected"),
    [
        (None, True, False, [1, 2, 4, 8, 16]),
        (600, True, False, [10, 20]),
        (None, True, True, []),
        (None, False, False, []),
    ],
)
def test_a_run_with_no_interval_still_saves(
    monkeypatch, minutes, saves, has_save_interval, expected
):
    hour, saved = 0, []
    monkeypatch.setattr(preemption.time, "monotonic", lambda: 3600 * hour)
    launch = LaunchConfig(checkpoint_interval_in_mins=minutes)
    saving = CheckpointConfig(
        save="folder" * saves, checkpoint_factor=has_save_interval * 2 or None
    )
    clock = preemption.TimeLimits()
    clock.on_start(SimpleNamespace(config=SimpleNamespace(launch=launch, checkpoint=saving)))
    for hour in range(25):
        if clock.take_save():
            saved.append(hour)
            clock.restart_save_timer()
    assert saved == expected
