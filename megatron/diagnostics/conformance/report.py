"""The results of the conformance checks."""

from typing import Literal, NamedTuple

from megatron.errors import UserError


class CheckResult(NamedTuple):
    """One check's outcome, with the measured error, the cause, or why it did not run."""

    name: str
    status: Literal["ok", "FAILED", "not checked"]
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.status:<13}{self.name}" + f": {self.detail}" * bool(self.detail)


class ConformanceError(UserError):
    """Some checks have failed. `results` holds those of all the checks."""

    def __init__(self, results: list[CheckResult]) -> None:
        super().__init__(results)  # as they came, so that it can be pickled
        self.results = results

    def __str__(self) -> str:
        failed = [result for result in self.results if result.status == "FAILED"]
        ran = sum(result.status != "not checked" for result in self.results)
        first = failed[0]
        return f"{len(failed)} of {ran} checks failed. The first is {first.name}: {first.detail}"
