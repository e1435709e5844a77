from pathlib import Path

from tests.guides.unbroken import unbroken_losses
from tests.support.harness import column, read_metrics


def test_the_rescued_run_is_the_unbroken_one(follow):
    printed = follow("guides/rescue.md")
    assert "finished" not in Path("train.log").read_text()
    assert "rank00000.safetensors" in printed.of("checkpoints verify")
    assert list(Path("runs/config/checkpoints").glob("global_step60.damaged-*"))
    assert column(read_metrics("runs/config/logs"), "loss") == unbroken_losses()
