"""Estimates of a layout's memory and speed, with no accelerator and no data."""

from megatron.planner.devices import GIB, GPUS, TRAINIUM, cpu_device
from megatron.planner.fitting import fit_micro_batch, fit_zero_stage
from megatron.planner.job import Job
from megatron.planner.memory import Memory, peak_memory
from megatron.planner.search import Estimate, Search

__all__ = [
    "GIB",
    "GPUS",
    "TRAINIUM",
    "Estimate",
    "Job",
    "Memory",
    "Search",
    "cpu_device",
    "fit_micro_batch",
    "fit_zero_stage",
    "peak_memory",
]
