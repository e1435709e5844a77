"""`lr` and `weight_decay` may stand at the top level or in `optimizer.params`."""

import pytest

from megatron.config import Config
from megatron.config.parsing.command_line import parse_settings


@pytest.mark.parametrize("words", ["lr=0.5", "lr=0.7 --set optimizer.params.lr=0.5"])
def test_setting_lr_replaces_the_one_in_the_optimizer_block(words):
    settings = parse_settings(["laptop", "--set", *words.split()])
    assert Config.from_settings(settings).optim.lr == 0.5
    assert settings.values["optimizer"]["params"]["betas"] == [0.9, 0.95]
