"""What a step of a run trains on."""

from megatron.training.run import Run

samples_of_step = Run.show_step
