"""Label files, and the packing that keeps examples whole."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from megatron.config import Settings, build_section
from megatron.config.data import DataConfig
from megatron.data import IGNORED_LABEL, DataPlan, Samples
from megatron.data.files.token_file import write_token_file
from megatron.data.resume import resume_plan
from megatron.data.summary import describe_data
from megatron.errors import UserError
from tests.data import reference
from tests.data.helpers import (
    VOCAB_SIZE,
    make_neox_plan,
    make_plan,
    numbered_documents,
    read,
    write,
)
from tests.data.test_order import small_chunks


def write_labels(prefix, documents, prompts):
    labels = [[-100] * n + ids[n:] for ids, n in zip(documents, prompts, strict=True)]
    write_token_file(prefix, labels, vocab_size=1 << 20)
    return str(prefix)


@pytest.fixture(scope="module", autouse=True)
def documents_that_span_chunks():
    with small_chunks():
        yield


def labelled(folder, lengths, prompts, name="a", first=1):
    documents = numbered_documents(lengths, first)
    return documents, {
        "train_data_paths": [write(folder / f"{name}_text_document", documents)],
        "train_label_data_paths": [
            write_labels(folder / f"{name}_label_document", documents, prompts)
        ],
    }


def rows_of(plan, count):
    return Samples(plan, "train", VOCAB_SIZE, with_positions=True).read(np.arange(count))


examples = st.lists(st.tuples(st.integers(1, 12), st.integers(0, 12)), min_size=1, max_size=25)


@pytest.mark.parametrize("pack_impl", ["packed", "unpacked", "pack_until_overflow"])
@settings(max_examples=15)
@given(examples)
def test_gpt_neox_keys_give_its_samples(tmp_path_factory, pack_impl, sizes):
    lengths, prompts = [n for n, _ in sizes], [min(size) for size in sizes]
    documents, keys = labelled(tmp_path_factory.mktemp("data"), lengths, prompts)
    scored = {token for ids, n in zip(documents, prompts, strict=True) for token in ids[n:]}
    kept = [ids if scored.intersection(ids[1:9]) else [] for ids in documents]
    assume(any(kept) and sum(lengths) > 8)
    plan = make_neox_plan(**keys, pack_impl=pack_impl, seq_length=8, train_iters=10)
    if pack_impl == "packed":
        expected = reference.packed(documents, 11, 8, 1234)
    else:
        expected = getattr(reference, pack_impl)(kept, 11, 8, 1234, True)
    tokens, labels, _ = Samples(plan, "train", VOCAB_SIZE).read(np.arange(10))
    for row, sample in enumerate(expected[:10]):
        padded = sample + [0] * (9 - len(sample))
        assert tokens[row].tolist() == padded[:-1]
        assert labels[row].tolist() == [t if t in scored else IGNORED_LABEL for t in padded[1:]]


@settings(max_examples=40)
@given(examples, st.booleans())
def test_each_epoch_scores_each_answer_once_or_counts_it(tmp_path_factory, sizes, allow_chopped):
    lengths, prompts = [n for n, _ in sizes], [min(size) for size in sizes]
    documents, keys = labelled(tmp_path_factory.mktemp("data"), lengths, prompts)
    answers, fates = [], Counter()
    for ids, prompt in zip(documents, prompts, strict=True):
        answer = ids[max(prompt, 1) : 9] if allow_chopped or len(ids) <= 9 else []
        answers += answer
        fates["cut"] += bool(answer) and len(ids) > 9
        fates["too_long" if ids[max(prompt, 1) :] else "unanswered"] += not answer
    assume(answers)
    plan = make_plan(
        train_data_paths=keys["train_data_paths"], instruction_tuning=True,
        allow_chopped=allow_chopped, seq_length=8, train_iters=None, train_epochs=3,
    )  # fmt: skip
    assert Counter(plan.sets["train"].sources[0].losses._asdict()) == fates
    tokens, labels, positions = rows_of(plan, plan.train_iters)
    for epoch in np.split(labels, 3):
        assert sorted(epoch[epoch >= 0].tolist()) == answers
    place = {token: at for ids in documents for at, token in enumerate(ids)}
    assert positions[tokens > 0].tolist() == [place[token] for token in tokens[tokens > 0]]
    assert (labels[labels >= 0] == tokens[labels >= 0] + 1).all()


def test_best_fit_leaves_little_padding_and_draws_each_epoch_anew(tmp_path):
    lengths = np.random.default_rng(0).integers(10, 50, 400).tolist()
    path = write(tmp_path / "a", numbered_documents(lengths))
    plan = make_plan(data_path=path, pack_impl="best_fit", seq_length=127)
    count = plan.sets["train"].sources[0].epoch_samples
    assert sum(lengths) > 0.97 * count * 128
    first, second = (read(plan, range(start, start + count)) for start in (0, count))
    assert len({tuple(sample) for sample in first + second}) > 1.9 * count


def test_epochs_cover_files_of_any_size_and_a_new_length_repeats_nothing(tmp_path):
    small, one = labelled(tmp_path, [5] * 3, [1] * 3)
    large, two = labelled(tmp_path, [5] * 9, [1] * 9, "b", first=100)
    keys = {"train_data_paths": one["train_data_paths"] + two["train_data_paths"]}
    keys |= {"instruction_tuning": True}
    answers = sorted(token for ids in small + large for token in ids[1:])
    plan = make_plan(**keys, train_iters=None, train_epochs=2, batch_size=5)
    labels = rows_of(plan, 24).labels
    assert plan.train_iters == 5
    assert sorted(labels[labels >= 0].tolist()) == sorted(answers * 2)

    keys |= {"train_data_paths": two["train_data_paths"]}
    plan = make_plan(**keys, data_phases=[{"step": 4, "seq_length": 9}])
    samples = Samples(plan, "train", VOCAB_SIZE, with_positions=True)
    labels = np.concatenate([samples.read(np.arange(n, n + 3)).labels.ravel() for n in (0, 3)])
    assert sorted(labels[labels >= 0].tolist()) == answers[12:]


def test_the_defaults_are_gpt_neoxs_unless_instruction_tuning_is_set():
    def packing(**keys):
        data = build_section(DataConfig, Settings().updated(keys, "the test"))
        return data.pack_impl, data.document_masking

    assert packing(train_data_paths=["a"], train_label_data_paths=["b"]) == ("packed", False)
    assert packing(instruction_tuning="false") == ("packed", False)
    assert packing(instruction_tuning=True, pack_impl=None) == ("best_fit", True)
    assert packing(instruction_tuning=True, pack_impl="unpacked") == ("unpacked", True)
    with pytest.raises(UserError, match="train_label_data_paths has 1 entries"):
        packing(data_path="a", train_label_data_paths=["b"])
    with pytest.raises(UserError, match="step 3 needs train_label_data_paths"):
        phases = [{"step": 3, "train_data_paths": ["c"]}]
        packing(train_data_paths=["a"], train_label_data_paths=["b"], data_phases=phases)


def test_the_table_counts_what_is_cut_and_skipped(tmp_path):
    _, keys = labelled(tmp_path, [3, 9, 9, 9, 4], [1, 2, 6, 7, 4])
    table = "\n".join(describe_data(make_plan(**keys, instruction_tuning=True)))
    assert "5 documents: 1 cut to 5 tokens, 2 skipped as too long, 1 skipped with no" in table


@pytest.mark.parametrize(
    ("lengths", "prompts", "message"),
    [
        ([6, 6], [1, 1], "it has 2 documents, not 3"),
        ([6, 5, 7], [1, 1, 1], "document 1 has 5 for 6 tokens"),
        ([6, 6, 6], [6, 6, 6], "scores no token"),
        ([6, 6, 6], [5, 5, 6], "none has an answer that fits"),
    ],
)
def test_labels_that_do_not_serve_are_refused(tmp_path, lengths, prompts, message):
    _, keys = labelled(tmp_path, [6, 6, 6], [1, 1, 1])
    write_labels(keys["train_label_data_paths"][0], numbered_documents(lengths), prompts)
    with pytest.raises(UserError, match=message):
        make_plan(**keys, instruction_tuning=True)


def test_missing_labels_and_labels_past_the_vocabulary_are_refused(tmp_path):
    with pytest.raises(UserError, match="needs the labels of"):
        make_plan(data_path=write(tmp_path / "b_text_document", [[1] * 9]), instruction_tuning=True)
    _, keys = labelled(tmp_path, [9], [1])
    write_labels(keys["train_label_data_paths"][0], [[*range(1, 9), VOCAB_SIZE]], [1])
    with pytest.raises(UserError, match=r"a_label_document\.bin holds the token id 60000"):
        rows_of(make_plan(**keys), 2)


def test_a_resume_takes_moved_labels_and_refuses_one_that_differs(tmp_path):
    # The changed label lies between the places that a token file's fingerprint reads.
    lengths, prompts = [5000] * 11, [1] * 11
    documents, keys = labelled(tmp_path, lengths, prompts)
    stored = DataPlan.model_validate_json(make_plan(**keys).model_dump_json())
    keys["train_label_data_paths"] = [write_labels(tmp_path / "moved", documents, prompts)]
    resumed = resume_plan(stored, make_plan(**keys), step=3)
    assert resumed.sets["train"].sources[0].labels == str(tmp_path / "moved")
    write_labels(tmp_path / "moved", documents, [1, 1, 2, *prompts[3:]])
    with pytest.raises(UserError, match="train_data_paths or its labels"):
        resume_plan(stored, make_plan(**keys), step=3)
