"""With its clipping off, AWS's optimizer is torch-xla's."""

from neuronx_distributed.parallel_layers.parallel_state import model_parallel_is_initialized
from torch_xla.distributed.zero_redundancy_optimizer import ZeroRedundancyOptimizer

from tests.backends.trainium.stand_in import note


class NeuronZero1Optimizer(ZeroRedundancyOptimizer):
    def __init__(self, *args, **kwargs):
        if not model_parallel_is_initialized():
            raise RuntimeError("initialize_model_parallel need to be called before")
        assert kwargs["grad_clipping"] is False, "its norm needs marks that our weights lack"
        note(zero1=kwargs["sharding_groups"])
        super().__init__(*args, **kwargs)
