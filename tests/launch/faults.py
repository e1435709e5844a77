"""AdamW with faults. A config names it, so that the real `train.py` meets them."""

import json
import os
from pathlib import Path

import torch

from megatron.runtime import launcher_events


class Faulty(torch.optim.AdamW):
    """`faults.json` lists a rank, a step and code to run there, once in all restarts."""

    def step(self):
        here = [int(os.environ.get("RANK", 0)), launcher_events.activity.step]
        for number, (*place, code) in enumerate(json.loads(Path("faults.json").read_text())):
            if place == here and not Path(f"struck{number}").exists():
                Path(f"struck{number}").touch()
                exec(f"import os, signal, time\n{code}", {})
        super().step()
