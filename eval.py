"""Score a trained model on lm-eval tasks. Start it with `deepy.py`, `torchrun` or `srun`."""

from megatron.launch.commands import COMMANDS

main = COMMANDS["eval"].main

if __name__ == "__main__":
    main()
