"""`NEURON_CC_FLAGS`: the user's flags for AWS's compiler, checked and then added to."""

import re
import shlex

from megatron.errors import UserError
from megatron.runtime.trainium.cores import Core

_LOGICAL_CORES = ("--logical-nc-config", "--lnc", "-lnc")


class CompilerFlags:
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
