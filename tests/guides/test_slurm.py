from functools import partial
from pathlib import Path

import pytest

from tests.guides.cluster_shell import slurm_cluster
from tests.guides.unbroken import unbroken_losses
from tests.support.harness import column, read_metrics


def test_a_run_moves_to_the_cluster_and_keeps_its_curve(follow, tmp_path_factory):
    with slurm_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        start = partial(cluster.start, "head")
        printed = follow(
            "guides/slurm.md",
            start=start,
            SLURM_CONF=cluster.environment["SLURM_CONF"],
            HOME=str(cluster.folder),
        )
    assert "2 ranks on 2 hosts" in printed.of("deepy doctor")
    assert "1 data x 2 tensor" in Path("deepy.out").read_text()
    assert " on node2" in Path("runs/config/logs/rank1.log").read_text()
    losses = column(read_metrics("runs/config/logs"), "loss")
    assert losses == pytest.approx(unbroken_losses(), abs=1e-3)
