"""The subcommands of `deepy`, one file each. `launch/commands.py` lists them."""
