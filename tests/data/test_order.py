import math
from collections import Counter
from contextlib import contextmanager
from itertools import pairwise
from unittest.mock import patch

import numpy as np
import pytest
import yaml
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from megatron.data import IGNORED_LABEL, Samples, shuffle
from megatron.data.files import content
from megatron.data.packing import whole_documents, windows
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

PACK_IMPLS = ["packed", "unpacked", "pack_until_overflow"]
LENGTHS = [3, 5, 2, 4, 9, 1, 4, 3, 2, 8]


@contextmanager
def small_chunks():
    """So that a few documents take the paths that millions do."""
    with (
        patch.object(content, "CHUNK", 4),
        patch.object(whole_documents, "CHUNK", 4),
        patch.object(windows, "STRIDE", 2),
        patch.object(shuffle, "FITS_IN_CACHE", 3),
    ):
        yield


def test_the_batches_that_gpt_neox_recorded(neox_dir, tmp_path):
    recordings = sorted(neox_dir.glob("runs/*/batches.npy"))
    assert recordings
    for path in recordings:
        config, batches = yaml.safe_load((path.parent / "config.yml").read_text()), np.load(path)
        keys = ["seed", "seq_length", "split", "train_iters", "eval_interval", "eval_iters"]
        plan = make_neox_plan(
            data_path=str(path.parent / config["data_path"]),
            data_cache_path=str(tmp_path),
            batch_size=batches.shape[1],
            **{key: config[key] for key in keys},
        )
        expected = batches.reshape(-1, batches.shape[2]).tolist()
        assert read(plan, range(len(expected))) == expected, path


def test_a_worked_example_from_gpt_neox(tmp_path):
    documents = [[10, 11, 12], [20, 21, 22, 23, 24], [30, 31], [40, 41, 42, 43]]
    plan = make_neox_plan(data_path=write(tmp_path / "a", documents), train_iters=5)
    expected = [[30, 31, 20, 21, 22], [21, 22, 23, 24, 40], [10, 11, 12, 20, 21]]
    assert read(plan, range(3)) == expected


@pytest.mark.parametrize("pack_impl", PACK_IMPLS)
@settings(max_examples=40)
@given(
    lengths=st.lists(st.integers(0, 14), min_size=1, max_size=12),
    seq_length=st.integers(1, 9),
    wanted=st.integers(1, 50),
    seed=st.integers(1, 2**32 - 1),
    allow_chopped=st.booleans(),
)
def test_each_packing_equals_the_plain_statement(
    tmp_path_factory, pack_impl, lengths, seq_length, wanted, seed, allow_chopped
):
    assume(sum(lengths) > seq_length and any(0 < n <= seq_length + 1 for n in lengths))
    documents = numbered_documents(lengths)
    plan = make_neox_plan(
        data_path=write(tmp_path_factory.mktemp("order") / "a", documents),
        pack_impl=pack_impl,
        allow_chopped=allow_chopped,
        seq_length=seq_length,
        train_iters=wanted,
        seed=seed,
    )
    options = [] if pack_impl == "packed" else [allow_chopped]
    expected = getattr(reference, pack_impl)(documents, wanted, seq_length, seed, *options)
    with small_chunks():
        assert read(plan, range(len(expected))) == expected


@pytest.mark.parametrize("weights", [[1], [5, 3, 2]])
def test_a_blend_interleaves_each_files_own_order(tmp_path, weights):
    corpora = [numbered_documents(LENGTHS, first=1000 * i + 1) for i in range(len(weights))]
    prefixes = [write(tmp_path / str(i), corpus) for i, corpus in enumerate(corpora)]
    # 40 samples are all that 4 epochs give, so the margin of 0.5% makes a fifth.
    plan = make_neox_plan(train_data_paths=prefixes, train_data_weights=weights, train_iters=40)
    shares = [weight / sum(weights) for weight in weights]
    orders = [
        reference.packed(corpus, math.ceil(40 * share * 1.005), 4, 1234)
        for corpus, share in zip(corpora, shares, strict=True)
    ]
    expected = [orders[source][number] for source, number in reference.blend(shares, 40)]
    assert read(plan, range(40)) == expected


def test_each_evaluation_holds_the_validation_weights(tmp_path):
    prefixes = [write(tmp_path / str(i), numbered_documents(LENGTHS, 1000 * i + 1)) for i in (0, 1)]
    plan = make_plan(
        train_data_paths=prefixes, valid_data_paths=prefixes, valid_data_weights=[3, 1]
    )
    sources = np.array([sample[0] // 1000 for sample in read(plan, range(160), "valid")])
    assert sources.reshape(10, 16).sum(axis=1).tolist() == [4] * 10


@pytest.mark.parametrize("pack_impl", PACK_IMPLS)
def test_the_parts_of_a_split_never_mix(tmp_path, pack_impl):
    prefix = write(tmp_path / "a", numbered_documents([4] * 10))
    plan = make_plan(data_path=prefix, split="1,1,1", pack_impl=pack_impl)
    for split, ids in [("train", range(1, 17)), ("valid", range(17, 29)), ("test", range(29, 41))]:
        assert set().union(*read(plan, range(100), split)) == set(ids)


@pytest.mark.parametrize("pack_impl", PACK_IMPLS)
def test_further_epochs_are_whole_and_freshly_shuffled(tmp_path, pack_impl):
    prefix = write(tmp_path / "a", numbered_documents([5] * 21))
    plan = make_neox_plan(data_path=prefix, train_iters=7, pack_impl=pack_impl)
    size = 26 if pack_impl == "packed" else 21
    epochs = [read(plan, range(i * size, (i + 1) * size)) for i in (0, 1, 2, 1000)]
    assert len({str(epoch) for epoch in epochs}) == 4
    for epoch in epochs:
        labels = Counter(token for sample in epoch for token in sample[1:])
        assert set(labels.values()) == {1}
        assert len(labels) == size * 4


def test_reading_is_a_pure_function_of_the_numbers(tmp_path):
    prefixes = [write(tmp_path / str(i), numbered_documents(LENGTHS, 1000 * i + 1)) for i in (0, 1)]
    plan = make_plan(train_data_paths=prefixes, train_data_weights=[2, 1])
    in_order = read(plan, range(200))
    numbers = np.random.default_rng(0).integers(200, size=300)
    assert read(plan, numbers) == [in_order[number] for number in numbers]


def test_train_epochs_replays_one_order(tmp_path):
    documents = numbered_documents(LENGTHS)
    prefix = write(tmp_path / "a", documents)
    plan = make_neox_plan(data_path=prefix, train_iters=None, train_epochs=3, batch_size=2)
    epoch = reference.packed(documents, 1, 4, 1234)[:-1]
    assert plan.train_iters == 9 * 3 // 2
    assert read(plan, range(27)) == epoch * 3


def test_train_epochs_replays_a_blend(tmp_path):
    prefixes = [write(tmp_path / str(n), numbered_documents([n], 100 * n)) for n in (17, 29)]
    plan = make_neox_plan(train_data_paths=prefixes, train_iters=None, train_epochs=2)
    samples = read(plan, range(plan.train_iters))
    assert plan.train_iters == 2 * (3 + 6)
    assert samples[:9] == samples[9:]


def test_eod_mask_loss_drops_the_label_after_the_eod(tmp_path):
    plan = make_plan(data_path=write(tmp_path / "a", [[1, 7, 2, 3, 7]]), train_iters=1)
    tokens, labels, _ = Samples(plan, "train", vocab_size=8, eod=7).read(np.arange(1))
    assert tokens.dtype == labels.dtype == np.int64
    assert (tokens.tolist(), labels.tolist()) == ([[1, 7, 2, 3]], [[7, IGNORED_LABEL, 3, 7]])


@pytest.mark.parametrize("pack_impl", PACK_IMPLS)
def test_positions_restart_at_each_document(tmp_path, pack_impl):
    documents = numbered_documents([0, *LENGTHS, 0, 12, 1, 1])
    firsts = {document[0] for document in documents if document}
    plan = make_plan(data_path=write(tmp_path / "a", documents), seq_length=7, pack_impl=pack_impl)
    rows = Samples(plan, "train", VOCAB_SIZE, with_positions=True).read(np.arange(30))
    for tokens, positions in zip(rows.tokens.tolist(), rows.positions.tolist(), strict=True):
        expected = [0]
        for before, token in pairwise(tokens):
            opens = token in firsts or (token == 0 and before != 0)  # 0 pads
            expected.append(0 if opens else expected[-1] + 1)
        assert positions == expected


def test_hundreds_of_data_sets_hold_their_weights(tmp_path):
    weights = np.random.default_rng(0).lognormal(0, 0.7, 200)
    prefixes = [write(tmp_path / str(i), [[i] * 40]) for i in range(len(weights))]
    plan = make_plan(train_data_paths=prefixes, train_data_weights=weights.tolist())
    sources = Samples(plan, "train", VOCAB_SIZE).read(np.arange(3000)).tokens[:, 0]
    shares = [source.weight for source in plan.sets["train"].sources]
    assert sources.tolist() == [source for source, _ in reference.blend(shares, 3000)]
    assert abs(np.bincount(sources) - 3000 * weights / weights.sum()).max() < 1.5


def test_a_token_past_the_vocabulary_names_the_file(tmp_path):
    plan = make_plan(data_path=write(tmp_path / "a", [[1, 2, 3, 4, 8]]), train_iters=1)
    with pytest.raises(UserError, match=f"{tmp_path}/a.bin holds the token id 8"):
        Samples(plan, "train", vocab_size=8).read(np.arange(1))


def test_a_file_that_changed_since_the_plan_is_refused(tmp_path):
    plan = make_plan(data_path=write(tmp_path / "a", numbered_documents(LENGTHS)))
    write(tmp_path / "a", numbered_documents(LENGTHS, first=2))
    with pytest.raises(UserError, match="not the data that this run was planned on"):
        Samples(plan, "train", VOCAB_SIZE).prepare(0)
