"""Data sources that generate their samples."""

import numpy as np
import pytest

from megatron.data import IGNORED_LABEL, DataSource, Sample, register
from megatron.errors import UserError
from tests.support.checkpoints import named, plan
from tests.support.harness import column, train

pytestmark = pytest.mark.usefixtures("in_scratch_folder")

PLUGIN = """
from megatron.data import DataSource, Sample, register

@register("counting")
class Counting(DataSource):
    stride: int = 1
    api_key: str = ""

    def sample(self, request):
        return Sample([request.number * self.stride % 300 + 1] * (request.seq_length + 1))
"""


@pytest.fixture
def values(tiny):
    return tiny | {"data_path": None, "data_source": "given", "seq_length": 4}


@pytest.fixture
def give(monkeypatch):
    """Registers a function as the source `given`."""
    monkeypatch.setattr(DataSource, "registry", dict(DataSource.registry))

    def give(function, name="given"):
        @register(name)
        class Given(DataSource):
            stride: int = 1
            api_key: str = ""

            def sample(self, request):
                return function(request)

    return give


def numbered(request):
    return Sample([request.number + 1] * (request.seq_length + 1))


def test_phases_skip_samples_and_change_their_count_and_length(values, give):
    give(numbered)
    phases = [{"step": 2, "skip_steps": 1}, {"step": 3, "train_batch_size": 2, "seq_length": 8}]
    run = plan(values | {"data_phases": phases})
    steps = [[sample["tokens"] for sample in run.show_step(step)] for step in (1, 2, 3)]
    assert steps == [
        [[number] * 4 for number in range(1, 9)],
        [[number] * 4 for number in range(17, 25)],
        [[25] * 8, [26] * 8],
    ]


def test_the_generator_depends_on_the_seed_the_split_and_the_number(values):
    def rows(split, numbers, **keys):
        run = plan(values | {"data_source": "synthetic", "seq_length": 16} | keys)
        return list(map(tuple, run.samples(split).read(np.array(numbers)).tokens))

    first = rows("train", [0, 1])
    assert rows("train", [1, 0]) == first[::-1]
    others = rows("valid", [0]) + rows("test", [0]) + rows("train", [0], seed=5)
    assert len({*first, *others}) == 5


def test_masks_and_document_positions(values, give):
    give(lambda request: Sample([5, request.tokenizer.eod, 6, 7, 8], [1, 1, 1, 0, 1]))
    values |= {"eod_mask_loss": True, "document_masking": True}
    run = plan(values)
    rows = run.samples("train").read(np.array([0]))
    assert rows.labels.tolist() == [[run.tokenizer.eod, IGNORED_LABEL, IGNORED_LABEL, 8]]
    assert rows.positions.tolist() == [[0, 1, 0, 1]]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda _: Sample([1] * 4), r"train sample 0: tokens has 4 values, .* \+ 1 = 5"),
        (lambda _: Sample([[1] * 5]), r"tokens has the shape \(1, 5\)"),
        (lambda _: Sample([1, 1, 1, 1, [1, 2]]), "tokens must be integers"),
        (lambda _: Sample([1.0] * 5), "tokens must be integers, not float64"),
        (lambda _: Sample([1, 2, 301, 3, 4]), "id 301 is outside the vocabulary, 0 to 300"),
        (lambda _: Sample([1, 2, 3, 4, -100]), "id -100 is outside"),
        (lambda _: Sample([1] * 5, [True] * 4), "loss_mask has 4 values"),
        (lambda _: Sample([1] * 5, [0.5] * 5), "loss_mask must hold only true and false"),
        (lambda _: [1] * 5, "must return a Sample, not list"),
        (lambda _: {}["x"], r"sample 0: .*test_data_sources.py:\d+: KeyError: 'x'"),
        (lambda _: Sample(np.random.default_rng().integers(300, size=5)), "different samples"),
    ],
)
def test_a_bad_sample_is_refused_before_the_model_is_built(values, give, function, message):
    give(function)
    with pytest.raises(UserError, match=f"data_source given.*{message}"):
        plan(values)


def test_a_bad_sample_later_in_the_run_is_named(values, give):
    give(lambda request: Sample([request.number * 10] * 5))
    with pytest.raises(UserError, match="train sample 31: the token id 310 is outside"):
        list(plan(values).show_step(4))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"data_path": "text"}, "does not work with data_path"),
        ({"pack_impl": "best_fit"}, "does not work with pack_impl"),
        ({"train_iters": None, "train_epochs": 1}, "does not work with train_epochs"),
        ({"data_phases": [{"step": 2, "train_data_paths": ["a"]}]}, "paths in data_phases"),
        ({"task": "embedding"}, "trains on examples, but data_source synthetic gives tokens"),
        ({"data_source": "nothing"}, "unknown data source nothing"),
        ({"data_source": {"type": "synthetic", "size": 1}}, "unknown key data_source.size"),
    ],
)
def test_keys_that_a_source_cannot_honour_are_refused(values, keys, message):
    with pytest.raises(UserError, match=message):
        plan(values | {"data_source": "synthetic"} | keys)


def test_a_resume_refuses_other_data_by_name(values, give, tiny, tmp_path):
    (tmp_path / "counting_source.py").write_text(PLUGIN)
    source = {"type": "counting", "api_key": "hunter2"}
    values = named(values, tmp_path, "run") | {"data_source": source, "exit_interval": 1}
    assert len(column(train(values | {"plugins": ["./counting_source.py"]}), "loss")) == 1
    files = [path for path in tmp_path.glob("run*/**/*") if path.is_file()]
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []

    offset = 0
    give(lambda request: numbered(request._replace(number=request.number + offset)), "counting")
    assert plan(values).start.counters.step == 1
    for keys, message in [
        ({"data_source": source | {"stride": 2}}, r"data_source.stride \(2, was 1\)"),
        ({"data_source": "synthetic"}, r"data_source \(synthetic, was counting\)"),
        ({"data_source": None, "data_path": tiny["data_path"]}, r"\(files, was counting\)"),
        ({"seed": 5}, r"seed \(5, was 1234\)"),
        ({"seq_length": 8}, r"seq_length \(8, was 4\)"),
    ]:
        with pytest.raises(UserError, match=message):
            plan(values | keys)
    offset = 1
    with pytest.raises(UserError, match="the samples of data_source counting"):
        plan(values)
