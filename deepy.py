#!/usr/bin/env python
"""Launch a script on every rank: `python deepy.py train.py a.yml b.yml`."""

from megatron.launch.cli import main

if __name__ == "__main__":
    main()
