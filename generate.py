"""Write text with a trained model. Start it with `deepy.py`, `torchrun` or `srun`."""

from megatron.launch.commands import COMMANDS

main = COMMANDS["generate"].main

if __name__ == "__main__":
    main()
