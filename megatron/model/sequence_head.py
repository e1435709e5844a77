"""The last layer of a task on whole texts, in place of the language model's."""

from torch import Tensor

from megatron.config import ModelConfig
from megatron.model.context import Context, Layer
from megatron.model.context_parallel.selection import gather_selected
from megatron.model.norms import Norm
from megatron.mpu import TensorParallel
from megatron.tasks import SequenceTask


class SequenceHead(Layer):
    def __init__(self, config: ModelConfig, task: SequenceTask, parallel: TensorParallel) -> None:
        super().__init__()
        self.parallel = parallel
        self.norm = Norm(config, config.hidden_size, parallel.axis)
        self.score = task.output_layer(config.hidden_size, parallel.axis)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """The outputs of the selected tokens or, given an objective, this rank's share of that."""
        outputs = self.score(gather_selected(x, context, self.parallel, self.norm).float())
        if context.objective is None:
            return outputs
        objective, loss = context.objective(outputs)
        context.cross_entropies.append(loss.detach() / context.cut_over.size)
        return objective / context.cut_over.size
