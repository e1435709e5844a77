"""Importing plugins, typing their keys, and checking what they support."""

import sys
from pathlib import Path
from textwrap import dedent

import pytest

from megatron.config import Config, plugins, read_files
from megatron.config.parsing.command_line import parse_settings
from megatron.config.registry import registries
from megatron.errors import UserError
from megatron.mpu.consistency_checks import check_same_config
from megatron.neox_arguments import NeoXArgs
from tests.support.harness import run_ranks
from tests.support.plugins import forgetting_plugins  # noqa: F401

MODEL = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 4, "max_position_embeddings": 8}
SIZES = "".join(f"{key}: {value}\n" for key, value in MODEL.items())
PLUGIN = """\
from megatron.config.model import Cost, MixerSpec
from megatron.config.registry import register
from megatron.config.section import LocalPath

@register("probe")
class Probe(MixerSpec):
    supports = frozenset({"tensor"})
    kernel: int = 3
    rate: float = 0.5
    tag: str = ""
    table: LocalPath = ""
    pad_token: str | None = None

    def check(self, model, layout):
        assert 13 / self.kernel != 1, "unlucky"

    def cost(self, model, workload):
        return Cost(flops=0)

    def build(self, args):
        raise NotImplementedError
"""


@pytest.fixture(autouse=True)
def probe_file(forgetting_plugins):  # noqa: F811
    Path("probe.py").write_text(PLUGIN)


def parsed(text, *words):
    Path("a.yml").write_text(SIZES + dedent(text))
    return Config.from_settings(parse_settings(["a.yml", *words]))


@pytest.mark.parametrize("entry", ["probe", "./probe.py", "[probe, probe.py]", "$HERE/probe.py"])
def test_a_module_or_a_file_is_imported_once(entry, monkeypatch):
    monkeypatch.setenv("HERE", str(Path.cwd()))
    Path("probe.py").write_text(PLUGIN + "open('imports', 'a').write('x')")
    config = parsed(f"mixer: probe\nplugins: {entry}").updated(seed=2)
    assert config.model.mixer[0].kernel == 3
    assert Path("imports").read_text() == "x"
    assert "plugins" not in config.resolved()
    assert list(config.needed_plugins()["model"]) == ["mixer probe"]


def test_its_keys_are_read_by_their_types(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/s")
    text = "mixer: {type: probe, rate: 1e-4, tag: 1.10, table: $SCRATCH/t}\nplugins: [probe]"
    mixer = parsed(text).model.mixer[0]
    assert (mixer.rate, mixer.tag, mixer.table) == (1e-4, "1.10", "/s/t")


@pytest.mark.parametrize(
    ("mixer", "key"),
    [("probe", "mixer"), ("{type: probe, rate: 0.5}", "mixer"), ("[probe, attention]", "mixer.0")],
)
def test_set_reaches_its_keys(mixer, key):
    words = ["--set", f"{key}.kernel=5", f"{key}.tag=007", "plugins=probe"]
    found = parsed(f"mixer: {mixer}", *words).model.mixer[0]
    assert (found.type, found.kernel, found.tag) == ("probe", 5, "007")


@pytest.mark.parametrize("words", [["--plugins", "./probe.py"], ["--set", "plugins=[./probe.py]"]])
def test_the_command_line_replaces_a_file_that_has_moved(words):
    assert parsed("plugins: [./old/probe.py]\nmixer: probe", *words).model.mixer[0].type == "probe"


def test_a_script_can_list_it():
    Path("a.yml").write_text(SIZES + "mixer: {type: probe, tag: 1.10}")
    assert NeoXArgs.from_ymls(["a.yml"], {"plugins": ["probe"]}).mixer[0]["tag"] == "1.10"


@pytest.mark.parametrize(
    ("mixer", "words", "message"),
    [
        ("{type: probe, kernal: 5}", [], r"a.yml:5: unknown key mixer.kernal. Did you mean kernel"),
        ("[attention, {type: probe, x: 5}]", [], r"mixer.1.x. This block takes type, kernel, rate"),
        ("{type: probe, kernel: wide}", [], r"a.yml:5: mixer.kernel is 'wide'"),
        ("{type: probe, kernel: 25,000}", [], r"a.yml:5: mixer.kernel has 25,000"),
        ("probe", ["--set", "mixer.kernel=25,000"], r"mixer.kernel has 25,000"),
        ("[probe, attention]", ["--set", "mixer.kernel=5"], r"does not name an item of the list"),
        ("{kernel: 5}", [], r"name the mixer in the entry type"),
        ("prob", [], r"unknown mixer prob. Choose from attention, .*probe"),
        ("{type: probe, kernel: 13}", [], r"unlucky \(.*probe.py:15\)"),
        ("{type: probe, kernel: 0}", [], r"probe.py:15: ZeroDivisionError"),
        ("{type: probe, pad_token: x}", [], r"pad_token of the mixer probe looks like a secret"),
    ],
)
def test_a_bad_key_is_named(mixer, words, message):
    with pytest.raises(UserError, match=message):
        parsed(f"mixer: {mixer}\nplugins: [probe]", *words)


@pytest.mark.parametrize(
    ("entries", "source", "message"),
    [
        (["./gone.py"], "", "there is no file ./gone.py"),
        (["gone"], "", "there is no module gone"),
        (["./bad.txt"], "", "neither a module's name nor a .py file"),
        ([{"a": 1}], "", "takes module names and local files"),
        (["https://example.invalid/bad.py"], "", "takes module names and local files"),
        (["./bad.py"], "x = 1\ndef f(:", "bad.py:2: SyntaxError"),
        (["bad"], "x = 1\ndef f(:", "bad.py:2: SyntaxError"),
        (["./bad.py"], "import json\njson.loads('')", "bad.py:2: JSONDecodeError"),
        (["bad"], "\nimport gone", "bad.py:2: ModuleNotFoundError: No module named 'gone'"),
        (["./bad.py"], "raise SystemExit(3)", "bad.py:1: SystemExit: 3"),
        (
            ["probe", "./bad.py"],
            PLUGIN,
            "bad.py:5: the mixer probe is already registered",
        ),
        (["./bad.py"], PLUGIN.replace("def build", "def biuld"), "bad.py:5: .* must define build"),
        (["./bad.py"], PLUGIN.replace('"tensor"', '"tp"'), "bad.py:5: Probe.supports has 'tp'"),
        (["./bad.py"], PLUGIN.replace("(MixerSpec)", ""), "bad.py:5: Probe must subclass"),
        (["./bad.py"], PLUGIN.replace("rate: float", "rate: range"), r"bad.py:\d+: PydanticSchema"),
        (["./probe.py", "other/probe.py"], "", "other/probe.py and .*probe.py have the same name"),
        (["other/json.py"], "", r"same name as .*json/__init__.py"),
        (["other"], "", "other is a folder without __init__.py"),
    ],
)
def test_a_faulty_plugin_gets_one_message(entries, source, message):
    Path("bad.py").write_text(source)
    Path("other").mkdir()
    for name in ("probe.py", "json.py"):
        Path("other", name).touch()
    with pytest.raises(UserError, match=f"^the given values: plugins.*{message}"):
        Config.from_values(MODEL | {"plugins": entries})


def test_a_plugin_that_failed_can_be_fixed_and_listed_again():
    values = MODEL | {"plugins": ["./probe.py"], "mixer": "probe"}
    Path("probe.py").write_text(PLUGIN + "1 / 0")
    with pytest.raises(UserError, match="ZeroDivisionError"):
        Config.from_values(values)
    assert "probe" not in registries()["mixer"] and "probe" not in sys.modules
    Path("probe.py").write_text(PLUGIN)
    assert Config.from_values(values).model.mixer[0].type == "probe"


def test_gpt_neox_stored_configs_import_nothing():
    Path("a.yml").write_text("plugins: [./probe.py]")
    assert read_files(["a.yml"], as_neox=True).values == {"plugins": ["./probe.py"]}
    assert "probe" not in plugins._imported


@pytest.mark.parametrize(
    ("keys", "named", "feature"),
    [
        ({"context_parallel_size": 2}, "context_parallel_size", "context"),
        ({"pipe_parallel_size": 2}, "pipe_parallel_size", "pipeline"),
        ({"model_parallel_size": 2, "sequence_parallel": True}, "sequence_parallel", "sequence"),
        ({"document_masking": True}, "document_masking", "documents"),
        ({"task": "embedding"}, "task: embedding, which packs examples,", "documents"),
        ({"device": "xla"}, "device: xla", "xla"),
        ({"device": "neuron"}, "device: neuron", "neuron"),
        ({"cuda_graphs": True}, "cuda_graphs", "cuda_graphs"),
        ({"precision": "fp8"}, "FP8", "fp8"),
    ],
)
def test_what_a_component_does_not_claim_is_refused(keys, named, feature):
    values = MODEL | {"plugins": ["probe"], "mixer": ["attention", "probe"]}
    Config.from_values(MODEL | keys)
    Config.from_values(values | {"model_parallel_size": 2})
    message = f'{named} does not work with the mixer probe .*add "{feature}" to its supports'
    with pytest.raises(UserError, match=message):
        Config.from_values(values | keys)


def compare_copies(folders):
    import torch.distributed as dist

    check_same_config(Config.from_values(MODEL | {"plugins": [folders[dist.get_rank()]]}))


def test_ranks_may_have_a_plugin_at_other_paths_but_not_other_copies():
    for name, source in {"same": PLUGIN, "edited": PLUGIN.replace("0.5", "0.6")}.items():
        Path(name).mkdir()
        Path(name, "probe.py").write_text(source)
    run_ranks(2, compare_copies, ["./probe.py", "same/probe.py"])
    with pytest.raises(UserError, match="rank 1 has another copy of the plugin probe"):
        run_ranks(2, compare_copies, ["./probe.py", "edited/probe.py"])


WITH_SECRETS = """\
from pydantic import Field
from megatron.config.callbacks import CallbackSpec
from megatron.config.registry import register
from megatron.config.task import SequenceObjective

@register("notify")
class Notify(CallbackSpec):
    api_key: str = Field("k-", pattern="^k-")
    auth: list[str] = []
    credentials: dict[str, str] = {}
    api_keys: list[str] = []
    webhook_url: str = ""
    channel: str = ""

    def build(self):
        raise NotImplementedError

@register("pairs")
class Pairs(SequenceObjective):
    sep_token: str = "[SEP]"
"""


@pytest.mark.parametrize(
    "entry",
    [
        "api_key: k-hunter2",
        "auth: [me, hunter2]",
        "credentials: {key: hunter2}",
        "api_keys: [hunter2]",
        "webhook_url: 'https://chat.invalid/hooks/hunter2'",
    ],
)
def test_a_callbacks_secret_is_not_stored(entry):
    Path("mine.py").write_text(WITH_SECRETS)
    config = parsed(f"plugins: [mine]\ncallbacks: [{{type: notify, channel: runs, {entry}}}]")
    assert "hunter2" in str(config.callbacks.model_dump())
    assert "hunter2" not in str(config.resolved())
    assert config.resolved()["callbacks"][0]["channel"] == "runs"


def test_an_error_does_not_show_a_secret():
    Path("mine.py").write_text(WITH_SECRETS)
    with pytest.raises(UserError, match=r"callbacks\.0\.api_key") as error:
        parsed("plugins: [mine]\ncallbacks: [{type: notify, api_key: hunter2}]")
    assert "hunter2" not in str(error.value)


def test_a_heads_key_that_would_be_stored_redacted_is_refused():
    Path("mine.py").write_text(WITH_SECRETS)
    with pytest.raises(UserError, match="sep_token of task: pairs looks like a secret"):
        parsed("plugins: [mine]\ntask: pairs")


def test_a_plugin_saved_on_windows_loads():
    Path("probe.py").write_bytes(PLUGIN.replace("\n", "\r\n").encode("utf-8-sig"))
    assert parsed("plugins: [./probe.py]\nmixer: Probe").model.mixer[0].kernel == 3
