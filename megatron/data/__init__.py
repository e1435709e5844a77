"""Token files, and the order in which a run reads them."""

from megatron.data.plan import DataPlan, plan_data
from megatron.data.resume import resume_plan
from megatron.data.samples import IGNORED_LABEL, Samples, open_samples
from megatron.data.token_file import TokenFile, write_token_file

__all__ = [
    "IGNORED_LABEL",
    "DataPlan",
    "Samples",
    "TokenFile",
    "open_samples",
    "plan_data",
    "resume_plan",
    "write_token_file",
]
