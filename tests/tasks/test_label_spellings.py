"""Labels as pandas, spreadsheets and CSV files leave them: the clean file's task, or a message."""

import pytest

from tests.preprocessing.commands import deepy, refused
from tests.tasks.helpers import write_lines

pytestmark = pytest.mark.usefixtures("in_scratch_folder")


@pytest.fixture
def command(small, tmp_path):
    def showing_a_step(labels, **keys):
        records = [{"text": f"text {n}", "label": label} for n, label in enumerate(labels)]
        paths = {"train_data_paths": [write_lines(tmp_path / "train.jsonl", records)]}
        write_lines(tmp_path / "run.json", [small | {"task": "classification"} | paths | keys])
        return "text run.json --step 1 --json"

    return showing_a_step


@pytest.mark.parametrize(
    ("saved", "clean", "keys"),
    [
        ([0.0, 1.0, 1.0], [0, 1, 1], {}),
        ([0, 1, 2.0], [0, 1, 2], {}),
        ([2.0, 1, 0], [2, 1, 0], {}),
        ([0.0, 2.0, 1.0], [0, 2, 1], {"label_names": ["a", "b", "c"]}),
        ([[0.0, 7.0], [3.0]], [[0, 7], [3]], {}),
        (["4.5", " 3", "1e-1"], [4.5, 3, 0.1], {"problem_type": "regression"}),
        (["1.1", "1.2"], [0, 1], {"label_names": ["1.1", "1.2"]}),
    ],
)
def test_the_targets_are_those_of_the_clean_file(command, saved, clean, keys):
    shown = deepy(command(saved, **keys))
    if keys.get("label_names") == saved:  # numbers are places only among names that are no numerals
        keys = {}
    assert '"targets"' in shown and shown == deepy(command(clean, **keys))


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (["3", "4.5"], 'line 2: "label" is "4.5", .* saved as text.* problem_type: regression'),
        (["4,5", "3,0"], "saved as text"),
        ([0, "1.0"], "saved as text"),
        (["[0, 1]", "[1, 1]"], "saved as text"),
        ([1.0, 3.0, 5.0], "may be scores or classes. Set problem_type"),
        ([[1.0, 2.0], [3.0, 4.0]], "equally long lists"),
        ([0, 1, True], "line 3: .* other labels are numbers"),
    ],
)
def test_labels_of_an_unclear_kind_are_refused(command, saved, message):
    refused(command(saved), message)
