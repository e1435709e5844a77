"""What `import torch_xla` calls on Trainium. torch-xla's own code then gives the rank its core."""

import os

from torch_xla._internal import neuron

from tests.backends.trainium.stand_in import aws_variables, note


def init():
    os.environ.setdefault("XLA_DISABLE_FUNCTIONALIZATION", "1")
    neuron.configure_pjrt_environment()
    note(variables=aws_variables())
