"""The list of checks that a config's components call for, and the loop that runs them."""

import pickle
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from megatron.checkpoint import config_with, starting_point
from megatron.config import CheckpointConfig, Config, Settings, build_section
from megatron.config.model import LayerSpec
from megatron.config.optim import OptimizerSpec
from megatron.config.registry import Feature, Spec
from megatron.config.task import Objective
from megatron.diagnostics.conformance import layers
from megatron.diagnostics.conformance.gradients import check_gradients, check_half_precision
from megatron.diagnostics.conformance.ranks import describe_error, run_ranks
from megatron.diagnostics.conformance.report import CheckResult, ConformanceError
from megatron.diagnostics.conformance.resume import ResumeChecks
from megatron.diagnostics.conformance.small_config import BATCH, small_config
from megatron.errors import UserError
from megatron.optim import check_optimizer


class _Layout(NamedTuple):
    name: str
    keys: Mapping[str, Any]
    claims: tuple[Feature, ...] = ()
    """The features that a component must claim to get this layout. All get one without."""
    ranks: int = 2
    resumes: bool = False
    """Whether it shards tensors in a way of its own, and so gets a resume check too."""


class _Check(NamedTuple):
    name: str
    run: Callable[[], str]
    """Returns a detail for the report, or raises `UserError` with the cause of the failure."""


_TENSOR = _Layout("tensor parallelism", {"model_parallel_size": 2}, ("tensor",), resumes=True)
_CONTEXT, _DOCUMENTS = {"context_parallel_size": 2}, {"document_masking": True}
_LAYOUTS = (
    _Layout("accumulation", {"train_micro_batch_size_per_gpu": BATCH}, ranks=1),
    _Layout("activation checkpointing", {"checkpoint_activations": True}, ranks=1),
    _Layout("ZeRO 1", {"zero_optimization": {"stage": 1}}, resumes=True),
    _Layout("ZeRO 3", {"zero_optimization": {"stage": 3}}),
    _TENSOR,
    _Layout("sequence parallelism", {**_TENSOR.keys, "sequence_parallel": True}, ("sequence",)),
    _Layout("pipeline parallelism", {"pipe_parallel_size": 2}, ("pipeline",), resumes=True),
    _Layout("context parallelism", _CONTEXT, ("context",)),
    _Layout("context parallelism with documents", _CONTEXT | _DOCUMENTS, ("context", "documents")),
    _Layout("expert parallelism", {"expert_parallel_size": 2}, ("expert",), resumes=True),
    _Layout("offload", {"zero_optimization": {"stage": 1, "cpu_offload": True}}, ("offload",)),
    _Layout("LoRA", {"lora_rank": 4}, ("lora",)),
)
_OUT_OF_REACH: dict[Feature, str] = {
    "cuda_graphs": "cuda_graphs=true",
    "fp8": "precision=fp8",
    "deepspeed": "engine=deepspeed",
    "xla": "device=xla",
    "neuron": "device=neuron",
}


def run_suite(
    settings: Settings, built_ins: bool = False, only: Sequence[str] = ()
) -> list[CheckResult]:
    """Run the checks and print a line for each. Raises `ConformanceError` if any fails.

    The result is empty if the config selects no component to check. This process forks the ranks,
    so it must not have computed with PyTorch: other callers use `check_conformance`.
    """
    settings.load_plugins()
    saving = build_section(CheckpointConfig, settings)
    config = config_with(settings, None if settings.describes_model else starting_point(saving))
    if not (tested := _tested(config, built_ins)):
        return []
    results = []
    with tempfile.TemporaryDirectory() as folder:
        config = small_config(config, tested, Path(folder))
        tested, model = _tested(config, built_ins, tested), config.model
        print(f"checking {', '.join(dict.fromkeys(spec.label for spec in tested))}")
        print(
            f"on CPU ranks, with {model.num_layers} layers, hidden size {model.hidden_size} and "
            f"{config.seq_length} tokens a sample\n",
            flush=True,  # or each forked rank would hold a copy
        )
        for check in _checks(config, tested):
            if not only or any(word in check.name for word in only):
                results.append(check if isinstance(check, CheckResult) else _run(check))
                print(results[-1], flush=True)
    if any(result.status == "FAILED" for result in results):
        raise ConformanceError(results)
    if not (passed := sum(result.status == "ok" for result in results)):
        raise UserError(f"no check ran: none that applies has {' or '.join(only)} in its name")
    print(f"\nall {passed} checks passed", flush=True)
    return results


def serve(settings: Settings, built_ins: bool, only: Sequence[str], answer: Path) -> None:
    """The process that `check_conformance` starts. It writes the results or the error."""
    outcome: object
    try:
        outcome = run_suite(settings, built_ins, only) or UserError(
            "the config selects no plugin's component. Select one, or pass built_ins=True."
        )
    except UserError as error:
        outcome = error
    answer.write_bytes(pickle.dumps(outcome))


def _tested(config: Config, built_ins: bool, before: Sequence[Spec] = ()) -> list[Spec]:
    """The components to check. With `before`, the stand-ins that shrinking added are left out."""
    return [
        spec
        for spec in config.components()
        if (built_ins or not type(spec).__module__.startswith("megatron."))
        and (not before or any(type(spec) is type(each) for each in before))
    ]


def _run(check: _Check) -> CheckResult:
    try:
        return CheckResult(check.name, "ok", check.run())
    except Exception as error:
        return CheckResult(check.name, "FAILED", describe_error(error))


def _checks(config: Config, tested: list[Spec]) -> Iterator[_Check | CheckResult]:
    own_layers = [spec for spec in tested if isinstance(spec, LayerSpec)]
    in_step = [spec for spec in tested if isinstance(spec, LayerSpec | Objective | OptimizerSpec)]
    if own_layers:
        yield from _layer_checks(config, own_layers)
    if in_step:
        bf16 = config.updated(precision="bf16")
        yield _Check("a step in bf16", partial(run_ranks, 1, check_half_precision, bf16))
    for layout in _claimed(config, in_step):
        yield _on(layout, config, "gradients with", partial(_on_ranks, check_gradients))
    resume = ResumeChecks(config)
    yield _Check("exact resume", resume.exact)
    for layout in _claimed(config, tested):
        if layout.resumes:
            yield _on(layout, config, "resume onto", resume.across)
    claims = [claim for claim in _OUT_OF_REACH if any(claim in spec.supports for spec in tested)]
    keys = ", ".join(["compile=true", *(_OUT_OF_REACH[claim] for claim in claims)])
    how = f"run `deepy verify --no-conformance` on the real hardware, with each of {keys}"
    yield CheckResult(", ".join(["torch.compile", *claims]), "not checked", how)


def _layer_checks(config: Config, specs: list[LayerSpec]) -> Iterator[_Check | CheckResult]:
    yield _Check("causality", partial(run_ranks, 1, layers.check_causality, config))
    features: dict[Feature, tuple[str, Callable[[Config], str]]] = {
        "documents": ("packed documents", layers.check_documents),
        "decoding": ("cached decoding", layers.check_decoding),
    }
    for feature, (name, function) in features.items():
        if not any(spec.works_with(feature) for spec in specs):
            continue
        if reason := _unsupported(config.model.components(), [feature]):
            yield CheckResult(name, "not checked", reason)
            continue
        yield _Check(name, partial(run_ranks, 1, function, config))
        if feature == "decoding" and _TENSOR in _claimed(config, specs):
            yield _on(_TENSOR, config, f"{name} with", partial(_on_ranks, function))
    for spec in specs:
        name = f"cost of the {spec.kind} {spec.type}"
        yield _Check(name, partial(run_ranks, 1, layers.check_cost, config, spec))


def _claimed(config: Config, specs: Sequence[Spec]) -> list[_Layout]:
    """The layouts that one of the components claims. Expert parallelism needs experts."""
    return [
        layout
        for layout in _LAYOUTS
        if any(all(map(spec.works_with, layout.claims)) for spec in specs)
        and ("expert" not in layout.claims or config.model.is_moe)
    ]


def _on(
    layout: _Layout, config: Config, prefix: str, run: Callable[[int, Config], str]
) -> _Check | CheckResult:
    """A check that calls `run` with a layout's rank count and config, or the reason not to."""
    name = f"{prefix} {layout.name}"
    if reason := _unsupported(config.components(), layout.claims):
        return CheckResult(name, "not checked", reason)
    try:
        config = config.updated(**layout.keys)
        _require_shardable_optimizer(config, layout.ranks)
    except UserError as error:  # a run with this layout would be refused too
        return CheckResult(name, "not checked", str(error).partition(" [")[0])
    return _Check(name, partial(run, layout.ranks, config))


def _unsupported(specs: Iterable[Spec], features: Sequence[Feature]) -> str | None:
    lacking = (spec for spec in specs if not all(map(spec.works_with, features)))
    return next((f"{spec.label} does not support it" for spec in lacking), None)


def _require_shardable_optimizer(config: Config, ranks: int) -> None:
    spec, parallel = config.optim.optimizer_spec, config.parallel
    if not parallel.splits_weights(parallel.layout(ranks)):
        return
    if spec.is_quantized:
        raise UserError(f"the rounding of {spec.label} depends on the layout")
    if not spec.is_elementwise:
        run_ranks(1, check_optimizer, config.optim, torch.device("cpu"), True)


def _on_ranks(function: Callable[[Config], str], ranks: int, config: Config) -> str:
    return run_ranks(ranks, function, config)
