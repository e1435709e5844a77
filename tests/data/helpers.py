from functools import partial
from itertools import count, islice

import numpy as np

from megatron.config.data import DataConfig
from megatron.data import IGNORED_LABEL, Samples, plan_data, write_token_file

VOCAB_SIZE = 60_000
RUN = {
    "seed": 1234,
    "seq_length": 4,
    "batch_size": 1,
    "train_iters": 20,
    "train_epochs": None,
    "eval_interval": 10,
    "eval_iters": 2,
}


def numbered_documents(lengths, first=1):
    """Documents in which no token occurs twice, so that a token tells where it came from."""
    ids = count(first)
    return [list(islice(ids, length)) for length in lengths]


def write(prefix, documents):
    write_token_file(prefix, documents, VOCAB_SIZE)
    return str(prefix)


def make_plan(phases=None, stored=None, **keys):
    """`phases` take the place of `data_phases` unchecked, as a checkpoint's do."""
    run = {key: keys.pop(key, default) for key, default in RUN.items()}
    data = DataConfig(**{"split": "1", **keys})
    data = data.model_copy(update={"data_phases": phases or data.data_phases})
    return plan_data(data, **run, stored=stored)


make_neox_plan = partial(make_plan, sample_order="neox")


def read(plan, numbers, split="train"):
    """The samples as lists of up to seq_length + 1 tokens, without their padding."""
    tokens, labels, _ = Samples(plan, split, VOCAB_SIZE).read(np.array(numbers))
    whole = [
        [int(inputs[0]), *targets[targets != IGNORED_LABEL].tolist()]
        for inputs, targets in zip(tokens, labels, strict=True)
    ]
    padding = [0] * plan.seq_length
    assert tokens.tolist() == [(sample + padding)[: plan.seq_length] for sample in whole]
    return whole
