"""What files may hold, what is inferred from them, and what is refused."""

import gzip
import json

import numpy as np
import pyarrow as pa
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from tokenizers.processors import TemplateProcessing

from megatron.errors import UserError
from megatron.training.data_loader import balance_by_length
from tests.tasks.helpers import data_keys, examples, planned, write_lines

SINGLE, MULTI = "single_label_classification", "multi_label_classification"


@pytest.fixture
def plan(small, tmp_path):
    """A run on these training labels or records, and these for validation."""

    def write(name, rows):
        records = [row if isinstance(row, dict) else {"text": "a", "label": row} for row in rows]
        return [write_lines(tmp_path / name, records)] if rows else None

    def plan(train, valid=(), **keys):
        paths = {"train_data_paths": write("train.jsonl", train)}
        paths["valid_data_paths"] = write("valid.jsonl", valid)
        return planned(small | {"task": "classification"} | paths | keys)

    return plan


@pytest.mark.parametrize(
    ("labels", "stated", "kind", "names", "targets"),
    [
        (["b", "a", "b"], {}, SINGLE, ["a", "b"], [1, 0, 1]),
        ([10, 2, -1], {}, SINGLE, ["-1", "2", "10"], [2, 1, 0]),
        ([True, False], {}, SINGLE, ["false", "true"], [1, 0]),
        ([1, 0], {"label_names": ["no", "yes", "maybe"]}, SINGLE, ["no", "yes", "maybe"], [1, 0]),
        (["a", "A"], {"label_names": ["A", "a"]}, SINGLE, ["A", "a"], [1, 0]),
        ([1, 2], {"label_names": [2, 1]}, SINGLE, ["2", "1"], [1, 0]),
        ([1.0, 3.0], {"problem_type": SINGLE}, SINGLE, ["1", "3"], [0, 1]),
        ([1, 2.5], {}, "regression", ["0"], [[1], [2.5]]),
        ([1, 5], {"problem_type": "regression"}, "regression", ["0"], [[1], [5]]),
        ([[0.5, 1], [2, 3]], {}, "regression", ["0", "1"], [[0.5, 1], [2, 3]]),
        ([[], ["b", "a"], "b"], {}, MULTI, ["a", "b"], [[0, 0], [1, 1], [0, 1]]),
        ([[0, 1, 1], [1.0, 0, 0]], {}, MULTI, ["0", "1", "2"], [[0, 1, 1], [1, 0, 0]]),
        ([[7], [3, 7]], {}, MULTI, ["3", "7"], [[0, 1], [1, 1]]),
        ([[0], [0, 1]], {"label_names": ["x", "y"]}, MULTI, ["x", "y"], [[1, 0], [1, 1]]),
    ],
)
def test_the_kind_and_names_are_inferred_unless_stated(plan, labels, stated, kind, names, targets):
    run = plan(labels, **stated)
    stored = run.config.resolved()
    assert (stored["problem_type"], stored["label_names"]) == (kind, names)
    assert run.data.sets["train"].targets.tolist() == targets


def test_short_lists_of_0_and_1_are_numbers_of_labels(plan):
    numbers = plan([[0], [1, 2]], valid=[[0], [1]]).data.sets["valid"]
    assert numbers.targets.tolist() == [[1, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize(
    ("train", "valid", "keys", "message"),
    [
        (["a", "b"], ["a", "c"], {}, 'valid.jsonl, line 2: "label" is "c", .* label_names'),
        (["a", "b"], [0], {}, 'valid.jsonl, line 1: "label" is 0, .* not among'),
        ([0, 2], [], {"label_names": ["a", "b"]}, "train.jsonl, line 2: .* not among"),
        (["a", None], [], {}, 'train.jsonl, line 2: "label" is empty'),
        (["a", " "], [], {}, 'line 2: "label" is empty'),
        ([1.5, float("nan")], [], {}, 'line 2: "label" is empty'),
        ([1.5, 1e300], [], {}, "line 2: .* a finite number"),
        ([1.5, "x"], [], {}, "line 2: .* a finite number"),
        (["x", 1.5], [], {}, "line 2: .* a name or a whole number"),
        (["x", ["y"]], [], {}, "line 2: .* a name or a whole number"),
        ([[0.5, 1], [2]], [], {}, "line 2: .* 2 values belong"),
        ([[0, 1, 0], [1, 0]], [], {}, "line 2: .* 3 values belong"),
        ([[0, 1, 0], [1, 0, 0]], [[1, 2, 0], [0, 0, 1]], {}, "valid.jsonl, line 1: .* 0 and 1"),
        ([[1, 2], [3, 4]], [], {}, "Set problem_type"),
        (["a", "b", " A. "], [], {}, "line 3: .* another is spelled 'a'.* label_names"),
        ([["\xe9"], ["b", "e\u0301"]], [], {}, "line 2: .* another is spelled"),
        ([0, "1", "n/a"], [], {}, 'line 3: "label" is "n/a", while another label is 0'),
        (["a", "a"], [], {}, "nothing to learn"),
        ([[], []], [], {}, "nothing to learn"),
        (["a", {"text": "a"}], [], {}, 'line 2: there is no key "label".* label_key'),
        (["a", {"text": " \n", "label": "b"}], [], {}, 'line 2: "text" is empty'),
        (["a", {"text": 3, "label": "b"}], [], {}, 'line 2: "text" is 3, not a string'),
        (
            ["a", {"text": "~" * 49, "label": "b"}],
            [],
            {"long_examples": "refuse"},
            'line 2: "text" has 49 tokens, and seq_length is 48',
        ),
        (["a", "b"], [], {"logit_z_loss": 1, "char_level_ppl": True}, "z_loss, char_level_ppl"),
        (["a"], [], {"train_data_paths": ["a", "b"], "train_data_weights": [1, 2]}, "_weights"),
        (["a", "b"], [], {"data_phases": [{"step": 2, "seq_length": 8}]}, "seq_length in data_"),
        ([], [], {}, "needs files of examples in train_data_paths"),
    ],
)
def test_a_bad_example_is_named_by_its_file_and_line(plan, train, valid, keys, message):
    with pytest.raises(UserError, match=message):
        plan(train, valid, **keys)


def test_long_texts_are_cut_and_counted(plan):
    texts = ["a" + "~" * 48, "~" * 48, "b"]
    run = plan([{"text": text, "label": text[0]} for text in texts], valid=["a"])
    kept = run.data.sets["train"].sequences(np.arange(3))
    assert [run.tokenizer.detokenize(ids) for ids in kept] == [text[:48] for text in texts]
    _, train, valid = run.data.describe(run.data_plan)
    assert "3 examples, 97 tokens; 1 cut" in train and "; 0 cut" in valid


@pytest.mark.parametrize("template", ["$A <|endoftext|>", "<|endoftext|> $A"])
def test_a_cut_keeps_the_tokens_that_the_tokenizer_adds(plan, small, tmp_path, template):
    backend, path = tokenizers.Tokenizer.from_file(small["vocab_file"]), str(tmp_path / "t.json")
    end = "<|endoftext|>", backend.token_to_id("<|endoftext|>")
    backend.post_processor = TemplateProcessing(template, special_tokens=[end])
    backend.save(path)
    run = plan([{"text": "~" * 60, "label": "a"}, "b"], vocab_file=path)
    backend.enable_truncation(48)
    assert (
        run.data.sets["train"].sequences(np.arange(1))[0].tolist() == backend.encode("~" * 60).ids
    )


@pytest.mark.parametrize("kind", ["single", "multi", "values", "pairs"])
def test_every_way_to_save_the_examples_gives_the_same_set(small, tmp_path, kind):
    values, rows = small | data_keys(kind, tmp_path), examples(kind, 8)
    lines = "\r\n\r\n".join(json.dumps(row | {"id": 1}, ensure_ascii=False) for row in rows)
    (tmp_path / "windows.JSONL").write_bytes(lines.encode("utf-8-sig"))
    (tmp_path / "packed.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "table.parquet", row_group_size=3)
    [clean] = planned(values).data_plan.sets["train"].sources
    paths = [str(tmp_path / name) for name in ("windows.JSONL", "*.gz", "table.parquet")]
    sources = planned(values | {"train_data_paths": paths}).data_plan.sets["train"].sources
    assert [source.fingerprint for source in sources] == [clean.fingerprint] * 3


def test_a_fault_in_a_table_names_its_row(small, tmp_path):
    path = tmp_path / "table.parquet"
    parquet.write_table(pa.table({"body": ["a", "b", "c"], "label": [0, 1, None]}), path)
    values = small | {"task": "classification", "train_data_paths": [str(path)]}
    with pytest.raises(UserError, match=r'has no column "text".* Set text_key'):
        planned(values)
    with pytest.raises(UserError, match=r'table\.parquet, row 3: "label" is empty'):
        planned(values | {"text_key": "body"})


def test_a_step_can_be_shown(small, tmp_path):
    values = small | data_keys("single", tmp_path, train=3, valid=5)
    paths = values["train_data_paths"] + values["valid_data_paths"]
    run = planned(values | {"train_data_paths": paths})
    names = run.config.task.label_names
    shown = [(s["prefix"], s["text"], names[s["targets"]]) for s in run.show_step(1)]
    files = zip(paths, (examples("single", 3), examples("single", 5, 1)), strict=True)
    assert sorted(shown) == sorted((path, *row.values()) for path, rows in files for row in rows)


def test_each_epoch_has_every_example_once_and_skips_pass_over_batches(small, tmp_path):
    values = small | data_keys("single", tmp_path, train=11) | {"train_iters": None}
    run = planned(values | {"train_epochs": 3})
    assert run.train_iters == 5
    order = run.samples("train").locate(np.arange(48))
    epochs = order[:44].reshape(4, 11)
    assert (np.sort(epochs) == np.arange(11)).all() and len(np.unique(epochs, axis=0)) == 4
    skipping = planned(values | {"train_iters": 9, "data_phases": [{"step": 3, "skip_steps": 2}]})
    assert (skipping.samples("train").locate(np.arange(16, 24)) == order[32:40]).all()


@given(st.integers(1, 6), st.integers(1, 6), st.data())
def test_hands_differ_by_less_than_one_example(hands, size, data):
    count = hands * size
    costs = np.array(data.draw(st.lists(st.integers(1, 999), min_size=count, max_size=count)))
    dealt = balance_by_length(costs, size)
    assert dealt.shape == (hands, size) and sorted(dealt.ravel()) == list(range(count))
    assert np.ptp(costs[dealt].sum(1)) <= np.ptp(costs)
