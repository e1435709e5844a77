"""Runs a shell command on the login node of a throwaway Slurm cluster with two nodes. Needs root.

python -m tests.guides.cluster_shell 'cd /my/folder; source .venv/bin/activate; sbatch --wait ...'
"""

import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

from tests.launch.cluster import Cluster


@contextmanager
def slurm_cluster(folder):
    with closing(Cluster(folder)) as cluster:
        cluster.boot()
        cluster.start_slurm()
        yield cluster


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, slurm_cluster(Path(scratch)) as hosts:
        streams = {"stdin": None, "stdout": None, "stderr": None}
        sys.exit(hosts.start("head", "bash", "-c", sys.argv[1], cwd=Path.cwd(), **streams).wait())
