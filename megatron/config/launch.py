"""Settings of where processes start."""

from typing import Annotated, Literal

from pydantic import Field

from megatron.config.section import LocalPath, Section


class LaunchConfig(Section):
    """Launch"""

    num_gpus: Annotated[int, Field(ge=-1)] | None = None
    """Processes on a host. By default one for each GPU, or on CPU as many as the layout needs."""
    master_addr: str | None = None
    """Under `srun`, the address of rank 0. By default the job's first host."""
    master_port: Annotated[int, Field(gt=0, lt=65536)] | None = None
    """The port on which the ranks meet. By default a free one; under `srun`, 29500."""
    hostfile: LocalPath | None = None
    """A file of `name slots=N` lines. `deepy.py` takes one that names this host alone."""
    include: str | None = None
    """GPUs to use, as `localhost:0,1`."""
    exclude: str | None = None
    """GPUs to leave out, written the same way."""
    num_nodes: Annotated[int, Field(ge=-1)] = -1
    """Number of hosts. More than one needs `torchrun` or `srun`."""
    launcher: Literal["pdsh", "openmpi", "mvapich", "slurm"] = "pdsh"
    """What starts the processes on other hosts. `deepy.py` starts those of this host."""
