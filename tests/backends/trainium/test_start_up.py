"""What is settled before AWS's runtime starts: the stack, the cores and the environment."""

import os
import shlex

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron import backends
from megatron.backends import select_backend
from megatron.backends.trainium import NeuronBackend, TrainiumXlaBackend
from megatron.config import Config
from megatron.errors import UserError
from megatron.launch.environment import forwarded, rank_environments
from megatron.launch.ipc.messages import StartRanks
from megatron.runtime.trainium import host, variables
from megatron.runtime.trainium.cores import core_of
from megatron.runtime.trainium.variables import CompilerFlags

XLA, NATIVE = TrainiumXlaBackend.packages, NeuronBackend.packages
MODEL = {
    "num_layers": 2,
    "hidden_size": 128,
    "num_attention_heads": 64,
    "max_position_embeddings": 8,
}


def prepare(backend, **values):
    backend().prepare(Config.from_values(MODEL | values))


def ranks(count, per_host=None):
    return {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": per_host or count}


@pytest.fixture(autouse=True)
def _as_imported_on_trainium(monkeypatch):
    monkeypatch.setitem(backends._BACKENDS, "xla", TrainiumXlaBackend())


@pytest.mark.parametrize(
    ("instance", "chips", "packages", "settings", "device", "cores"),
    [
        ("trn1.2xlarge", 1, XLA, {}, "xla", 2),
        ("trn1n.32xlarge", 16, XLA, {}, "xla", 32),
        ("trn2.48xlarge", 16, XLA, {}, "xla", 64),
        ("trn2u.48xlarge", 16, NATIVE, {}, "neuron", 64),
        ("trn2.48xlarge", 16, NATIVE, {"NEURON_LOGICAL_NC_CONFIG": 1}, "neuron", 128),
        ("trn2.48xlarge", 16, NATIVE, {"NEURON_RT_VISIBLE_CORES": "4-7, 9"}, "neuron", 5),
        ("", 1, NATIVE, {"NEURON_PLATFORM_TARGET_OVERRIDE": "trn3"}, "neuron", 4),
        ("inf2.xlarge", 1, XLA, {"CUDA_VISIBLE_DEVICES": ""}, "cpu", None),
    ],
)
def test_auto_takes_the_installed_stack(
    on_host, instance, chips, packages, settings, device, cores
):
    on_host(instance, chips, packages=packages, **settings)
    backend = select_backend("auto")
    assert backend.name in (device, "cuda")
    assert backend.name == "cuda" or backend.device_count() == cores


@pytest.mark.parametrize(
    ("instance", "chips", "packages", "settings", "message"),
    [
        ("trn1.32xlarge", 0, XLA, {}, "no /dev/neuron0"),
        ("trn1.32xlarge", 16, XLA[:3], {}, "needs AWS's neuronx_distributed"),
        ("trn2.48xlarge", 16, (), {}, "needs AWS's torch_neuronx"),
        ("trn1.32xlarge", 16, XLA, {"PJRT_DEVICE": "CPU"}, "PJRT_DEVICE is 'CPU'"),
        ("trn1.32xlarge", 16, XLA, {"NEURON_LOGICAL_NC_CONFIG": 2}, "trn1 takes 1"),
        ("Standard PC", 16, XLA, {}, "NEURON_PLATFORM_TARGET_OVERRIDE"),
    ],
)
def test_auto_never_slides_onto_the_cpu(on_host, instance, chips, packages, settings, message):
    on_host(instance, chips, packages=packages, **settings)
    with pytest.raises(UserError, match=message):
        select_backend("auto")
    assert select_backend("cpu").name == "cpu"


@pytest.mark.parametrize(
    ("instance", "packages"), [("trn1.2xlarge", NATIVE), ("trn2.3xlarge", XLA)]
)
def test_the_native_device_is_refused_where_only_xla_can_run(on_host, instance, packages):
    on_host(instance, packages=packages)
    with pytest.raises(UserError, match="device=xla"):
        select_backend("neuron")


@pytest.mark.parametrize(
    ("backend", "key", "value"),
    [
        (NeuronBackend, "moe_num_experts", 4),
        (NeuronBackend, "precision", "fp8"),
        (TrainiumXlaBackend, "zero_optimization", {"stage": 2}),
    ],
)
def test_what_a_stack_cannot_run_is_refused_under_auto_too(on_host, backend, key, value):
    on_host("trn2.48xlarge")
    with pytest.raises(UserError, match=f"device: {backend.name} does not work with .*{key}"):
        prepare(backend, **{key: value})


@pytest.mark.parametrize("text", ["3-1", "0-3,2", "a", "1,", "0-99999999999"])
def test_a_bad_list_of_cores_is_named(text):
    with pytest.raises(UserError, match="NEURON_RT_VISIBLE_CORES"):
        host.visible_cores({"NEURON_RT_VISIBLE_CORES": text})


@pytest.mark.parametrize(
    ("instance", "backend", "count", "accepted"),
    [
        ("trn1.32xlarge", TrainiumXlaBackend, 32, [1, 2, 4, 8, 32]),
        ("trn1.32xlarge", TrainiumXlaBackend, 8, [1, 2, 8]),
        ("trn1.32xlarge", TrainiumXlaBackend, 16, []),
        ("trn2.48xlarge", TrainiumXlaBackend, 64, [1, 4, 16, 32, 64]),
        ("trn2.48xlarge", TrainiumXlaBackend, 2, []),
        ("trn2.48xlarge", NeuronBackend, 64, [1, 4, 16, 64]),
        ("trn2.48xlarge", NeuronBackend, 2, [1, 2]),
    ],
)
def test_only_groups_that_the_chips_connect_are_taken(on_host, instance, backend, count, accepted):
    on_host(instance, **ranks(count))
    for tensor in (size for size in (1, 2, 4, 8, 16, 32, 64) if size <= count):
        if tensor in accepted:
            prepare(backend, model_parallel_size=tensor)
        else:
            with pytest.raises(UserError, match="model_parallel_size" if accepted else "num_gpus"):
                prepare(backend, model_parallel_size=tensor)


@pytest.mark.parametrize(
    ("flags", "values", "message"),
    [
        ("--target trn1", {}, "this host is trn2"),
        ("-lnc=1", {}, "NEURON_LOGICAL_NC_CONFIG is 2"),
        ("--model-type=unet-inference", {}, "is a transformer"),
        ("--auto-cast=none --auto-cast all", {"precision": "bf16"}, "must stay in fp32"),
        ("--auto-cast=matmult", {}, "precision asks for fp32"),
        ("--auto-cast=matmult --auto-cast-type=fp8_e4m3", {"precision": "bf16"}, "asks for bf16"),
        ("--cache_dir=a", {"compile_cache": "b"}, "Remove one"),
        ("--logfile 'a", {}, "no closing quotation"),
        ("--auto-cast=matmult --target=trn2 --lnc 2", {"precision": "bf16"}, None),
        ("--auto-cast=matmult --auto-cast-type=tf32", {"allow_tf32": True}, None),
        ("--cache_dir=./a/", {"compile_cache": "a"}, None),
    ],
)
def test_a_users_flags_are_checked_against_the_model(on_host, flags, values, message):
    on_host("trn2.48xlarge", NEURON_CC_FLAGS=flags)
    if message:
        with pytest.raises(UserError, match=f"NEURON_CC_FLAGS.*{message}"):
            prepare(TrainiumXlaBackend, **values)
    else:
        prepare(TrainiumXlaBackend, **values)
        variables.set_for_xla(host.core())
        assert os.environ["NEURON_CC_FLAGS"].startswith(flags)


WORDS = ["-O1", "--model-type=generic", "--model-type generic", "--auto-cast=matmult", "-lnc 2"]


@given(st.lists(st.sampled_from([*WORDS, "--logfile '$a --auto-cast b'"]), max_size=4))
def test_a_users_flags_are_kept_and_never_overruled(words):
    text, core = " ".join(words), core_of("trn2")
    whole = CompilerFlags(text).for_xla(core)
    wanted = {"--model-type=transformer": "generic", "--auto-cast=none": "matmult"}
    wanted["--logical-nc-config=2"] = "-lnc"
    assert shlex.split(whole.removeprefix(text)) == [f for f in wanted if wanted[f] not in text]
    assert CompilerFlags(whole).for_xla(core) == whole


@pytest.mark.parametrize("name", ["XLA_DOWNCAST_BF16", "XLA_DISABLE_FUNCTIONALIZATION"])
def test_variables_that_change_the_maths_are_refused(on_host, name):
    on_host("trn1.32xlarge", **{name: 1})
    with pytest.raises(UserError, match=name):
        variables.set_for_xla(host.core())


def test_sruns_ranks_get_torchruns_names_and_efa(on_host):
    slurm = {
        "SLURM_PROCID": 40,
        "SLURM_LOCALID": 8,
        "SLURM_STEP_NUM_TASKS": 64,
        "SLURM_STEP_NUM_NODES": 2,
    }
    on_host("trn1.32xlarge", **slurm, FI_EFA_FORK_SAFE=0, GLOO_SOCKET_IFNAME="ens32")
    TrainiumXlaBackend().set_place()
    expected = {"RANK": "40", "LOCAL_RANK": "8", "WORLD_SIZE": "64", "LOCAL_WORLD_SIZE": "32"}
    expected |= {"FI_PROVIDER": "efa", "FI_EFA_FORK_SAFE": "0", "CCOM_SOCKET_IFNAME": "ens32"}
    assert expected.items() <= os.environ.items()


def test_an_odd_pipeline_is_refused_under_xla(on_host):
    on_host("trn1.32xlarge", **ranks(96, per_host=32))
    with pytest.raises(UserError, match=r"pipe_parallel_size is 3.*even size"):
        prepare(TrainiumXlaBackend, pipe_parallel_size=3, num_layers=6)
    prepare(TrainiumXlaBackend, pipe_parallel_size=6, num_layers=6)


def test_efa_is_needed_across_hosts_and_by_native_pipelines(on_host):
    on_host("trn2.48xlarge", efa=False, **ranks(4))
    NeuronBackend().set_place()
    assert "FI_PROVIDER" not in os.environ
    with pytest.raises(UserError, match=r"pipe_parallel_size.* needs EFA"):
        prepare(NeuronBackend, pipe_parallel_size=2)
    on_host("trn2.48xlarge", efa=False, **ranks(128, per_host=64))
    with pytest.raises(UserError, match="several hosts needs EFA"):
        NeuronBackend().set_place()


def test_the_launcher_deals_out_each_hosts_own_cores(on_host, tmp_path):
    shared = {"NEURON_COMPILE_CACHE_URL": "s3://a/b", "NEURON_EXTRACT_GRAPHS_ONLY": "1"}
    on_host("trn1.32xlarge", HOME=tmp_path, NEURON_RT_VISIBLE_CORES="0-7", **shared)
    assert forwarded([]) == shared
    start = StartRanks([0, 2], True, 4, 8, "b", 1, 2, "127.0.0.1", 1)
    for own, cores in [({}, "0,2"), ({"NEURON_RT_VISIBLE_CORES": "8-9,16"}, "8,16")]:
        for rank in rank_environments(own, start):
            assert rank["NEURON_RT_VISIBLE_CORES"] == cores
            assert "CUDA_VISIBLE_DEVICES" not in rank


def test_peak_memory_is_the_drivers_figure_for_the_fullest_core(on_host):
    on_host("trn1.2xlarge", 1)
    for core, peak in enumerate([7, 2**33]):
        folder = host.ROOT / f"sys/devices/virtual/neuron_device/neuron0/neuron_core{core}"
        (folder / "stats/memory_usage/device_mem").mkdir(parents=True)
        (folder / "stats/memory_usage/device_mem/peak").write_text(f"{peak}\n")
    assert TrainiumXlaBackend().peak_memory() == 2**33
