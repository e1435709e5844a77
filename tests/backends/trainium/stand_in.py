"""A host's files, and the fakes of AWS's packages, in place of Trainium."""

import json
import os
from pathlib import Path

FAKES = Path(__file__).parent / "fakes"


def make_host(root, instance, chips=16, efa=True):
    names = [f"dev/neuron{chip}" for chip in range(chips)] + ["dev/infiniband/uverbs0"] * efa
    files = dict.fromkeys(names, "") | {"sys/devices/virtual/dmi/id/product_name": f"{instance}\n"}
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def environment(root, device):
    """Python processes that start with it find that host, and that device's packages."""
    search_path = [FAKES, FAKES / device, FAKES.parents[3]]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, search_path)),
        "STAND_IN_ROOT": str(root),
    }


def note(**facts):
    """For the fakes, to tell a test what they were given."""
    from megatron.runtime.trainium import host

    with (host.ROOT / f"notes{os.environ['RANK']}").open("a") as file:
        print(json.dumps(facts), file=file)


def notes(root, rank, key):
    lines = map(json.loads, (root / f"notes{rank}").read_text().splitlines())
    return [line[key] for line in lines if key in line]


def aws_variables():
    prefixes = ("NEURON_", "TORCH_NEURONX_", "XLA_", "FI_", "MALLOC_")
    return {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
