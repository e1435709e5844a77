"""The environment that AWS's packages read as they start."""

import os
import re
import shlex
from pathlib import Path

from megatron.errors import UserError
from megatron.runtime.trainium import host
from megatron.runtime.trainium.cores import Core

_EFA = {"FI_PROVIDER": "efa", "FI_EFA_USE_DEVICE_RDMA": "1", "FI_EFA_FORK_SAFE": "1"}
_XLA_DEFAULTS = {
    "NEURON_FUSE_SOFTMAX": "1",
    "NEURON_RT_ASYNC_EXEC_MAX_INFLIGHT_REQUESTS": "3",
    # Without it torch-xla gives no rank a core of its own, and each is a job of one.
    "TORCHELASTIC_RUN_ID": "deepy",
}
_XLA_SWITCHED_OFF = {
    "XLA_USE_BF16": "turns the fp32 master weights to bf16; use `precision: bf16` instead",
    "XLA_DOWNCAST_BF16": "turns the fp32 master weights to bf16; use `precision: bf16` instead",
    "XLA_DISABLE_FUNCTIONALIZATION": "makes torch-xla split tensors wrongly",
    "XLA_USE_SPMD": "gives all cores to one process, and deepy runs a rank on each",
}
_LOGICAL_CORES = ("--logical-nc-config", "--lnc", "-lnc")


class CompilerFlags:
    """`NEURON_CC_FLAGS`: the user's flags for AWS's compiler, checked and then added to."""

    def __init__(self, text: str) -> None:
        self._text = text
        try:
            words = shlex.split(text)
        except ValueError as error:
            raise UserError(f"NEURON_CC_FLAGS: {str(error).lower()}. Fix its quotes.") from None
        self._words = [part for word in words for part in _name_and_value(word)]

    def value(self, *names: str) -> str | None:
        """A flag's value. The last occurrence counts, as it does for the compiler."""
        pairs = zip(self._words, [*self._words[1:], ""], strict=False)
        return next((value for name, value in reversed([*pairs]) if name in names), None)

    def check(self, core: Core, matmul_dtype: str) -> None:
        """Refuse flags that contradict the host, or the config's dtype for matmuls."""
        family, target = core.chip.family, self.value("--target")
        if target and not target.startswith(family):
            raise _refusal(f"--target {target}", f"this host is {family}")
        if (joined := self.value(*_LOGICAL_CORES)) not in (None, str(core.joined)):
            raise _refusal(
                f"--logical-nc-config {joined}", f"NEURON_LOGICAL_NC_CONFIG is {core.joined}"
            )
        if (kind := self.value("--model-type")) not in (None, "transformer", "generic"):
            raise _refusal(f"--model-type {kind}", "the model is a transformer")
        cast, cast_to = self.value("--auto-cast"), self.value("--auto-cast-type") or "bf16"
        if cast == "all":
            raise _refusal("--auto-cast all", "the optimizer and the loss must stay in fp32")
        if cast == "matmult" and cast_to != matmul_dtype:
            raise _refusal(
                f"--auto-cast matmult to {cast_to}", f"precision asks for {matmul_dtype}"
            )

    def for_xla(self, core: Core) -> str:
        """The user's flags, followed by our defaults for those that they leave out."""
        # Older compilers round fp32 matmuls to bf16 unless told otherwise.
        wanted: dict[tuple[str, ...], str] = {
            ("--model-type",): "transformer",
            ("--auto-cast",): "none",
        }
        if core.chip.family != "trn1":
            wanted[_LOGICAL_CORES] = str(core.joined)
        added = [f"{names[0]}={v}" for names, v in wanted.items() if self.value(*names) is None]
        return " ".join(filter(None, [self._text, *added]))


def _name_and_value(word: str) -> list[str]:
    return word.split("=", 1) if re.match(r"--?[\w-]+=", word) else [word]


def _refusal(flag: str, reason: str) -> UserError:
    return UserError(f"NEURON_CC_FLAGS has {flag}, but {reason}. Remove that flag.")


def is_on(name: str) -> bool:
    return os.environ.get(name, "").lower() not in ("", "0", "false")


def compiler_flags() -> CompilerFlags:
    return CompilerFlags(os.environ.get("NEURON_CC_FLAGS", ""))


def ranks_per_host(world_size: int) -> int:
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        if name in os.environ:
            return int(os.environ[name])
    return max(world_size // int(os.environ.get("SLURM_STEP_NUM_NODES", 1)), 1)


def set_place(rank: int, local_rank: int, world_size: int) -> None:
    """Set `torchrun`'s rank variables. AWS's packages do not read `srun`'s or `mpirun`'s."""
    os.environ.update(
        LOCAL_WORLD_SIZE=str(ranks_per_host(world_size)),
        RANK=str(rank),
        LOCAL_RANK=str(local_rank),
        WORLD_SIZE=str(world_size),
    )


def use_efa(needed_by: str) -> None:
    if not host.has_efa():
        raise UserError(
            f"on Trainium, {needed_by} needs EFA, and this host has no /dev/infiniband/uverbs*. "
            "Attach its EFA interfaces and install their driver."
        )
    _set_defaults(_EFA)
    if interface := os.environ.get("GLOO_SOCKET_IFNAME"):
        _set_defaults({"CCOM_SOCKET_IFNAME": interface})


def set_for_xla(core: Core) -> None:
    for name, effect in _XLA_SWITCHED_OFF.items():
        if is_on(name):
            raise UserError(f"{name} is set, which {effect}. Unset it.")
    _set_defaults(_XLA_DEFAULTS)
    os.environ.update(
        PJRT_DEVICE=host.PJRT_DEVICE,
        NEURON_CC_FLAGS=compiler_flags().for_xla(core),
        XLA_DISABLE_FUNCTIONALIZATION="0",  # torch-neuronx's default is 1
    )
    if core.chip.family != "trn1":
        # AWS's training scripts set both.
        os.environ["NEURON_LOGICAL_NC_CONFIG"] = str(core.joined)
        os.environ["NEURON_RT_VIRTUAL_CORE_SIZE"] = str(core.joined)


def set_xla_cache(cache: str) -> None:
    folder, flagged = Path(cache).absolute(), compiler_flags().value("--cache_dir")
    if flagged and Path(flagged).absolute() != folder:
        raise UserError(
            f"compile_cache is {cache}, but NEURON_CC_FLAGS has --cache_dir {flagged}. "
            "Remove one of them."
        )
    os.environ["NEURON_COMPILE_CACHE_URL"] = str(folder)


def set_native_cache(cache: str) -> None:
    """Set torch-neuronx's cache. Its locks stay in the host's temporary folder, as AWS asks."""
    folder = Path(cache).absolute()
    os.environ["TORCH_NEURONX_NEFF_CACHE_DIR"] = str(folder / "neff")
    os.environ["TORCH_NEURONX_HLO_CACHE_DIR"] = str(folder / "hlo")


def _set_defaults(variables: dict[str, str]) -> None:
    for name, value in variables.items():
        os.environ.setdefault(name, value)
