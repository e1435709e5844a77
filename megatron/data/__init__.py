"""Data sources, token files, and the order in which a run reads them."""

from megatron.config.data import DataSource, Sample, SampleRequest
from megatron.config.registry import register
from megatron.data.files.labels import IGNORED_LABEL
from megatron.data.files.token_file import TokenFile, write_token_file
from megatron.data.plan import DataPlan, Stage
from megatron.data.planning import plan_data
from megatron.data.samples import Rows, Samples

__all__ = [
    "IGNORED_LABEL",
    "DataPlan",
    "DataSource",
    "Rows",
    "Sample",
    "SampleRequest",
    "Samples",
    "Stage",
    "TokenFile",
    "plan_data",
    "register",
    "write_token_file",
]
