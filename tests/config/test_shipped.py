"""GPT-NeoX's keys and configs, and our own."""

import csv
import json

import pytest

from megatron.commands.plan import print_plan
from megatron.config import Config, read_files
from megatron.config.parsing.neox_keys import REFUSED, WITHOUT_EFFECT
from megatron.config.reference import generated_files
from megatron.config.root import SECTION_OF_KEY
from megatron.errors import UserError
from megatron.model import count_parameters
from tests.config.test_reading import MODEL
from tests.support.harness import ROOT

REFUSED_FILES = {
    "gmlp_small.yml": "gmlp is not supported",
    "llemma/34B.yml": "unknown key attention_type",
    "llemma/7B.yml": "unknown key decay_lr_to",
    "mistral/7B.yml": "write mlp_width: 14336",
    "rwkv/170M.yml": "rwkv is not supported",
} | {f"mamba/mamba-{size}.yml": "mamba is not" for size in ("130M", "370M", "790M", "1.4B", "2.8B")}


@pytest.fixture
def neox_keys(neox_dir):
    with (neox_dir / "config-keys.tsv").open() as file:
        return list(csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE))


def test_every_neox_key_has_one_fate(neox_keys):
    for row in neox_keys:
        assert sum(row["key"] in keys for keys in (SECTION_OF_KEY, WITHOUT_EFFECT, REFUSED)) == 1, (
            row
        )
    assert not {row["key"] for row in neox_keys if row["class"] == "math"} & WITHOUT_EFFECT


def test_every_neox_default_is_accepted_and_is_ours(neox_keys):
    defaults = {row["key"]: json.loads(_as_json(row["default"])) for row in neox_keys}
    explicit, plain = (
        Config.from_values(defaults | MODEL).resolved(),
        Config.from_values(MODEL).resolved(),
    )
    differing = {key for key in plain if plain[key] != explicit[key]}
    assert differing == {
        "gradient_accumulation_steps",
        "master_port",
        "pipe_partition_method",
        "wandb_host",
    }


def _as_json(default):
    is_literal = default in ("null", "true", "false") or default[0] in '"-0123456789'
    return default if is_literal else json.dumps(default)


def test_every_neox_config_is_planned_or_refused_by_name(neox_dir, capsys):
    folder = neox_dir / "configs"
    paths = sorted(folder.rglob("*.yml"))
    assert len(paths) == 59
    for path in paths:
        settings = read_files([path])
        if "num_layers" not in settings.values:
            settings = settings.with_defaults(read_files([folder / "llama/7B.yml"]).values, "7B")
        if message := REFUSED_FILES.get(path.relative_to(folder).as_posix()):
            with pytest.raises(UserError, match=message):
                print_plan(settings, 96)
        else:
            print_plan(settings, None)
            assert " parameters; " in capsys.readouterr().out, path


@pytest.mark.parametrize(
    ("name", "vocabulary", "parameters"),
    [
        ("gpt2-124M", 50257, 124_439_808),
        ("pythia-14M", 50304, 14_067_712),
        ("pythia-70M", 50304, 70_426_624),
        ("pythia-2.8B", 50304, 2_775_208_960),
        ("pythia-160M", 50304, 162_322_944),
        ("pythia-1.4B", 50304, 1_414_647_808),
        ("llama-8B", 128256, 8_030_261_248),
        ("llama-70B", 128256, 70_553_706_496),
    ],
)
def test_our_configs_have_the_published_sizes(name, vocabulary, parameters):
    files = [ROOT / "configs" / f"{name}.yml", ROOT / "configs/local_setup.yml"]
    config = Config.from_settings(read_files(files))
    assert count_parameters(config, vocabulary) == parameters
    assert config.keys_without_effect() == []
    assert config.training.batching(config.parallel.layout(32).data).size >= 512


def test_the_reference_is_current():
    for name, content in generated_files().items():
        assert (ROOT / name).read_text() == content, "run: make reference"


def test_the_muon_file_changes_the_optimizer_and_keeps_its_settings():
    model = ROOT / "configs/pythia-160M.yml"
    plain, muon = (
        Config.from_settings(read_files(files)).optim
        for files in ([model], [model, ROOT / "configs/muon.yml"])
    )
    assert (muon.optimizer_name, muon.optimizer.params) == ("muon", plain.optimizer.params)
