import shutil
import subprocess
import sys

import pytest

from megatron.config.data import DataConfig
from megatron.data import DataPlan
from megatron.data.corpora import split_documents
from megatron.data.resume import resume_plan
from megatron.data.summary import describe_data
from megatron.errors import UserError
from tests.data.helpers import make_neox_plan, make_plan, numbered_documents, read, write


@pytest.fixture(autouse=True)
def corpora(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("data/a", numbered_documents([3, 5, 2, 4, 9] * 18))
    write("data/b", numbered_documents([6, 7] * 5, first=1000))


@pytest.mark.parametrize(
    ("split", "documents", "edges"),
    [
        ("969, 30, 1", 1000, [0, 969, 999, 1000]),
        ("1,1,1", 10, [0, 4, 7, 10]),
        ("949/50/1", 250, [0, 238, 250, 250]),
    ],
)
def test_splits_that_gpt_neox_made(split, documents, edges):
    parts = split_documents(DataConfig(split=split).split_shares, documents)
    assert [parts[0].start] + [part.stop for part in parts] == edges


def test_the_counts_that_fix_each_order(tmp_path):
    plan = make_neox_plan(data_path="data/a", split="8,1,1", batch_size=8, train_iters=35)
    counts = {split: planned.sources[0].ordered_samples for split, planned in plan.sets.items()}
    assert counts == {"train": 35 * 8, "valid": 4 * 2 * 8, "test": 2 * 8}
    assert not (tmp_path / "data" / "index_cache").exists()


def test_an_empty_or_unread_part_is_no_set():
    plan = make_plan(data_path="data/b", split="969,100,1")
    assert list(plan.sets) == ["train", "valid"]
    assert list(make_plan(data_path="data/b", split="8,1,1", eval_iters=0).sets) == ["train"]


BLEND = {"train_data_paths": ["data/a", "data/b"]}
EPOCHS = {"train_iters": None, "train_epochs": 1}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "set data_path or train_data_paths"),
        ({**BLEND, "seq_length": 65}, "train_data_paths: data/b has 65 tokens.*too few"),
        ({"data_path": "data/b", "split": "9,1", "seq_length": 7}, "valid part of data/b.*split"),
        ({"data_path": "data/b", "split": "1,999"}, "train part of data/b"),
        ({**BLEND, "pack_impl": "unpacked", "allow_chopped": False}, "data/b.*allow_chopped"),
        ({**BLEND, **EPOCHS, "pack_impl": "unpacked"}, "train_epochs needs pack_impl packed"),
        ({**BLEND, **EPOCHS, "train_data_weights": [1, 2]}, "needs equal train_data_weights"),
        ({**BLEND, **EPOCHS, "batch_size": 999}, "less than one batch"),
    ],
)
def test_what_cannot_be_trained_on(keys, message):
    with pytest.raises(UserError, match=message):
        make_plan(**keys)


@pytest.mark.parametrize(("alpha", "shares"), [(1, [0.5, 0.5]), (0.3, [0.177, 0.823])])
def test_weight_by_num_documents_is_gpt_neoxs_and_warns(alpha, shares):
    plan = make_plan(**BLEND, weight_by_num_documents=True, weighted_sampler_alpha=alpha)
    assert [round(source.weight, 3) for source in plan.sets["train"].sources] == shares
    assert "not proportional" in list(describe_data(plan))[-1]


def test_the_start_up_lines():
    phases = [
        {"step": 129, "train_data_weights": [0, 1], "train_batch_size": 2},
        {"step": 130, "skip_steps": 4},
        {"step": 999, "seq_length": 8},
    ]
    plan = make_plan(**BLEND, train_data_weights=[3, 1], train_iters=132, data_phases=phases)
    assert list(describe_data(plan)) == [
        "             tokens     share    epochs  training data, up to step 128",
        "                414   75.000%      0.93  data/a",
        "                 65   25.000%      2.00  data/b",
        "             tokens     share    epochs  training data, up to step 132",
        "                414    0.000%      0.93  data/a",
        "                 65  100.000%      3.00  data/b",
        "from step 129: another blend, batches of 2 samples",
        "from step 130: the batches of 4 steps are skipped",
        "from step 999, which is past train_iters: samples of 8 tokens",
    ]


def test_a_longer_run_on_moved_data_keeps_its_order():
    stored = make_neox_plan(**BLEND, train_data_weights=[0.1, 0.7])
    expected = read(stored, range(500))
    shutil.move("data", "moved")
    wanted = make_neox_plan(
        train_data_paths=["moved/a", "moved/b"], train_data_weights=[1, 7], train_iters=500
    )
    resumed = resume_plan(DataPlan.model_validate_json(stored.model_dump_json()), wanted, 1)
    assert resumed.train_iters == 500
    assert list(describe_data(resumed)) == list(describe_data(wanted))
    assert read(resumed, range(500)) == expected
    assert read(wanted, range(20)) != expected[:20]


def test_more_epochs_keep_the_order():
    stored = make_neox_plan(data_path="data/b", **EPOCHS)
    resumed = resume_plan(stored, make_neox_plan(data_path="data/b", train_iters=45), 1)
    assert read(resumed, range(45)) == read(stored, range(15)) * 3


def test_evaluation_may_change():
    stored = make_plan(**BLEND, valid_data_paths=["data/b"], test_data_paths=["data/b"])
    wanted = make_plan(
        **BLEND, valid_data_paths=["data/b"], test_data_paths=["data/a"], eval_iters=50
    )
    resumed = resume_plan(stored, wanted, 1)
    assert read(resumed, range(9), "valid") == read(stored, range(9), "valid")
    assert read(resumed, range(9), "test") == read(wanted, range(9), "test")
    assert list(resume_plan(stored, make_plan(**BLEND), 1).sets) == ["train"]
    assert resume_plan(make_plan(**BLEND), stored, 1) == stored


@pytest.mark.parametrize(
    ("keys", "change"),
    [
        (BLEND, {"seed": 1}),
        (BLEND, {"seq_length": 5}),
        (BLEND, {"pack_impl": "unpacked"}),
        (BLEND, {"train_data_weights": [1, 2]}),
        (BLEND, {"train_data_paths": ["data/b", "data/a"]}),
        (BLEND, {"train_data_paths": ["data/a"]}),
        ({**BLEND, "weighted_sampler_alpha": 0.3}, {"weight_by_num_documents": True}),
        ({"data_path": "data/a", "pack_impl": "unpacked"}, {"allow_chopped": False}),
        ({"data_path": "data/a"}, {"split": "9,1"}),
        ({"data_path": "data/a"}, {"data_path": "data/b"}),
    ],
)
def test_other_training_data_is_refused_by_its_key(keys, change):
    with pytest.raises(UserError, match=f"differs from the checkpoint's in {next(iter(change))} "):
        resume_plan(make_plan(**keys), make_plan(**keys | change), 1)


def test_the_data_layer_imports_no_torch(pytestconfig):
    code = "import sys, megatron.data, megatron.tokenizer; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=pytestconfig.rootpath, check=True)
