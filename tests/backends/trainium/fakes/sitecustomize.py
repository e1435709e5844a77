"""Python imports this at start-up. XLA's CPU device stands in for its Neuron device."""

import os
from pathlib import Path

from megatron.runtime.trainium import host

host.ROOT = Path(os.environ["STAND_IN_ROOT"])
host.PJRT_DEVICE = "CPU"
