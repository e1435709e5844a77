"""An optimizer that a plugin registers."""

import pytest

from megatron.config import Config
from megatron.errors import UserError
from tests.support.checkpoints import assert_bit_equal, attempts, named, stored
from tests.support.harness import column, read_metrics, run_ranks
from tests.support.probes import layout

SIGNUM = {"type": "signum", "lr": 1e-3, "momentum": 0.8}
PLUGIN = {"plugins": ["tests.optim.plugin_signum"], "optimizer": SIGNUM}


def test_it_learns_and_resumes_exactly_in_either_spelling(tiny, tmp_path):
    values = tiny | PLUGIN | layout(2, zero=1)
    unbroken, broken = named(values, tmp_path, "unbroken"), named(values, tmp_path, "broken")
    nested = {"optimizer": {"type": "Signum", "params": {"lr": 1e-3, "momentum": 0.8}}}
    runs = [unbroken, broken | {"exit_interval": 6}, broken | nested]
    assert "error" not in str(run_ranks(2, attempts, *runs))
    saved = stored(broken["save"])
    assert_bit_equal(saved, stored(unbroken["save"]))
    state = {name for name in saved if name.startswith("block0.mlp.linear1.") and ":" in name}
    assert state == {
        f"block0.mlp.linear1.{key}" for key in ("weight:average", "bias:exp_avg", "bias:exp_avg_sq")
    }
    losses = column(read_metrics(broken["log_dir"]), "loss")
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"optimizer": SIGNUM | {"momentum": 2}}, "momentum.*less than 1"),
        ({"optimizer": {"type": "signum", "params": {"momentun": 0.5}}}, "momentun"),
        ({"optimizer": SIGNUM | {"params": {"momentum": 0.5}}}, "momentum is given both"),
        ({"optimizer": "signun"}, "unknown optimizer signun.*signum"),
        ({"device": "xla"}, r"optimizer.type signum \(use Adam\)"),
    ],
)
def test_its_keys_and_features_are_checked(tiny, keys, message):
    with pytest.raises(UserError, match=message):
        Config.from_values(tiny | PLUGIN | keys)
