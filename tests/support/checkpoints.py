"""Several runs in the same processes, which saves starting them anew."""

from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path

import torch
import torch.distributed as dist

from megatron.checkpoint import open_checkpoint
from megatron.config import Settings
from megatron.errors import UserError
from megatron.mpu.sharding import whole
from megatron.training import loop
from megatron.training.run import plan_run

AWKWARD = """a b'c"d $HOME $(e) [f-g]*?"""


def named(values, tmp_path, name):
    return values | {"save": str(tmp_path / name), "log_dir": str(tmp_path / f"{name}-logs")}


def settings_of(values):
    return Settings().updated(values, "the test")


def plan(values, world_size=1):
    return plan_run(settings_of(values), world_size)


def stored(location, iteration=None):
    tensors = open_checkpoint(str(location), iteration).stored()
    return {name: tensors.read(name, whole(shape)) for name, shape in tensors.shapes.items()}


def assert_bit_equal(actual, expected):
    assert actual.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []


def repeatable(metrics):
    keys = ("step", "loss", "lr", "grad_norm", "tokens", "loss_scale", "valid_loss", "test_loss")
    return [{key: line[key] for key in keys if key in line} for line in metrics]


def attempt(values):
    """On a rank: train, and return all that was printed, a `UserError` included."""
    with redirect_stdout(StringIO()) as output:
        try:
            loop.train(settings_of(values))
        except UserError as error:
            print(f"error: {error}")
    dist.barrier()
    return output.getvalue()


def attempts(*runs):
    return [attempt(values) for values in runs]


def steps_in(folder):
    """Without the random end of the names of those set aside."""
    names = (path.name.partition("-")[0] for path in Path(folder).glob("*global_step*"))
    return {name.removeprefix("global_step") for name in names}


def flip_last_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))
