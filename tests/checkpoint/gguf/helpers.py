import copy
import re
import shutil
from contextlib import contextmanager

import pytest

from megatron.commands.export import main
from tests.checkpoint.huggingface.helpers import drawn_model


def saved_model(folder, corpus, family, seed=0, **keys):
    """Save a drawn model of 307 rows with a tokenizer of 301 tokens, and return the model."""
    model = drawn_model(family, seed, **copy.deepcopy(keys))  # the library edits nested blocks
    model.save_pretrained(folder)
    shutil.copy(corpus["vocab_file"], folder)
    return model


def exported(source, output, *flags):
    main(["--input_dir", str(source), "--output_dir", str(output), *map(str, flags)])
    return output


@contextmanager
def refused(cause):
    """The command must end with an error message that matches `cause`."""
    with pytest.raises(SystemExit) as stop:
        yield
    assert re.search(cause, str(stop.value.__context__))
