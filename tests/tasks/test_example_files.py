"""Folders of examples that earlier releases read differently."""

import csv
import shutil
from pathlib import Path

import pytest

from megatron.config import Settings
from megatron.errors import UserError
from megatron.tasks.reading import example_files, read_whole_records, records_in
from megatron.training.loop import train
from tests.support.harness import run_ranks
from tests.tasks.helpers import examples, planned, write_lines

READ_BEFORE = ["a.jsonl", "license_cases.jsonl", "public/a.jsonl"]
PASSED_OVER_BEFORE = ["licensed/a.jsonl", "old~/a.jsonl", "public/readmes/a.jsonl"]


def write_files(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_lines(folder / name, examples("single", 9, seed=name))


def _train(values):
    train(Settings().updated(values, "the test"))


def test_a_resume_keeps_the_files_that_the_run_began_with(small, tmp_path, caplog):
    folder = tmp_path / "licensed_data"
    values = small | {"task": "classification", "train_data_paths": [str(folder)]}
    values |= {"save": str(tmp_path / "save"), "exit_interval": 1}
    write_files(folder, READ_BEFORE)
    run_ranks(1, _train, values)
    before = planned(values).data_plan
    write_files(folder, PASSED_OVER_BEFORE)
    assert planned(values).data_plan == before
    assert "3 files stay out" in caplog.text
    assert len(planned(values | {"save": None}).data_plan.sets["train"].sources) == 6
    write_files(folder, ["b.jsonl"])
    with pytest.raises(UserError, match=r"train_data_paths \(7 files, was 3"):
        planned(values)


def test_a_glob_lost_only_what_it_matched_or_what_lay_below(tmp_path):
    write_files(tmp_path, READ_BEFORE + PASSED_OVER_BEFORE)
    assert example_files([f"{tmp_path}/*"], 3) == [tmp_path / name for name in READ_BEFORE]
    assert len(example_files([f"{tmp_path}/*/*.jsonl", f"{tmp_path}/public"], 4)) == 4


def test_an_archive_gives_its_hidden_examples_to_a_run_that_began_with_them(tmp_path):
    write_files(tmp_path / "d", ["a.jsonl", ".ipynb_checkpoints/a.jsonl", "__MACOSX/._a.jsonl"])
    archive = Path(shutil.make_archive(tmp_path / "d", "zip", tmp_path / "d"))
    counts = [sum(map(len, records_in(archive, ["text"], before))) for before in (None, 9, 18)]
    assert counts == [9, 9, 18]


def test_a_readme_in_a_folder_of_its_own_is_no_example(tmp_path):
    write_files(tmp_path, ["a.jsonl", "docs/README.md"])
    assert example_files([str(tmp_path)], None) == [tmp_path / "a.jsonl"]


@pytest.mark.parametrize("kind", ["single", "value", "values"])
def test_a_run_plans_the_same_examples_from_a_csv_in_a_store(small, tmp_path, s3, kind):
    records = examples(kind, 9)
    with (s3.path / "a.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([("Text", "Label"), *(each.values() for each in records)])
    fingerprints = set()
    for path in (write_lines(tmp_path / "a.jsonl", records), s3.url):
        plan = planned(small | {"task": "classification", "train_data_paths": [path]}).data_plan
        fingerprints.add(plan.sets["train"].sources[0].fingerprint)
    assert len(fingerprints) == 1


def test_messages_that_pandas_wrote_to_a_csv_are_not_taken_for_text(tmp_path):
    messages = [{"role": "user", "content": "Hi"}]
    with (path := tmp_path / "a.csv").open("w") as file:
        csv.writer(file).writerows([("chosen", "rejected"), ("a", "b"), (messages, messages)])
    with pytest.raises(UserError, match='row 3: "chosen" holds messages in Python'):
        list(read_whole_records([path], ["chosen", "rejected"]))


def test_a_folder_with_a_held_out_split_gets_a_warning(tmp_path, caplog):
    write_files(tmp_path, ["train.jsonl", "test.jsonl"])
    example_files([str(tmp_path)], None)
    assert "several splits" in caplog.text


def test_a_csv_gives_the_labels_that_json_gives(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("Text;Label\n7;1\nb;4.5\nc;TRUE\nd;[1, 2]\ne;007\nf;null\ng;good\n")
    (records,) = records_in(path, ["text", "label"], None, ["label"])
    assert [each.values["label"] for each in records] == [
        1,
        4.5,
        True,
        [1, 2],
        "007",
        "null",
        "good",
    ]
    assert records[0] == (f"{path}, row 2", {"text": "7", "label": 1})
