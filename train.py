"""Train. Start it with `deepy.py`, `torchrun` or `srun`."""

from megatron.launch.commands import COMMANDS

main = COMMANDS["train"].main

if __name__ == "__main__":
    main()
