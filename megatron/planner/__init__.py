"""Estimates of a layout's memory and speed, with no accelerator and no data."""

from megatron.planner.devices import GIB, GPUS, TRAINIUM, Device, cpu_device
from megatron.planner.job import Job, ModelPlacement
from megatron.planner.memory import Memory, peak_memory
from megatron.planner.micro_batch import fit_micro_batch, largest_that_fits
from megatron.planner.search import Choice, Estimate, Search
from megatron.planner.zero_stage import fit_zero_stage

__all__ = [
    "GIB",
    "GPUS",
    "TRAINIUM",
    "Choice",
    "Device",
    "Estimate",
    "Job",
    "Memory",
    "ModelPlacement",
    "Search",
    "cpu_device",
    "fit_micro_batch",
    "fit_zero_stage",
    "largest_that_fits",
    "peak_memory",
]
