"""The command line, and the launcher that starts and watches the ranks.

Unlike `torchrun`, it restarts in a second, regroups after a lost host, and prints one error.
"""
