"""The default order. No token occurs twice in the corpora, so counting tokens counts documents."""

import shutil
from collections import Counter
from itertools import accumulate

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from megatron.data import IGNORED_LABEL, Samples
from megatron.data.summary import describe_data
from megatron.errors import UserError
from tests.data.helpers import VOCAB_SIZE, make_plan, numbered_documents, read, write
from tests.data.test_blend import small_blocks
from tests.data.test_order import small_chunks
from tests.data.test_phases import batches, resumed

PACK_IMPLS = ["packed", "unpacked", "pack_until_overflow", "best_fit"]
LENGTHS = st.lists(st.integers(0, 12), min_size=2, max_size=9).map(lambda some: [*some, 3, 9])
PHASES = st.fixed_dictionaries(
    {},
    optional={
        "train_data_weights": st.sampled_from([[1, 1], [0, 1], [5, 2]]),
        "train_batch_size": st.integers(1, 3),
        "seq_length": st.integers(2, 11),
    },
).filter(bool)


@pytest.fixture(scope="module", autouse=True)
def small_steps():
    with small_blocks, small_chunks():
        yield


def inputs_of(rows):
    return [token for batch in rows for token in batch.tokens[batch.labels >= 0].tolist()]


def assert_in_whole_epochs(seen, members):
    """Each run of `len(members)` is all of them, and what is left at the end has none twice."""
    seen = [token for token in seen if token in members]
    for start in range(0, len(seen), len(members)):
        epoch = seen[start : start + len(members)]
        assert len(set(epoch)) == len(epoch)


@pytest.mark.parametrize("pack_impl", PACK_IMPLS)
@settings(max_examples=20)
@given(
    lengths=st.tuples(LENGTHS, LENGTHS),
    seq_length=st.integers(2, 11),
    seed=st.integers(1, 2**32 - 1),
    stop=st.integers(1, 20),
    changes=st.dictionaries(st.integers(1, 40), PHASES, max_size=4),
)
def test_no_document_comes_again_before_all_have_come(
    tmp_path_factory, pack_impl, lengths, seq_length, seed, stop, changes
):
    """In a blend that is stopped, extended and steered."""
    folder = tmp_path_factory.mktemp("epochs")
    corpora = [numbered_documents(each, 1000 * at + 1) for at, each in enumerate(lengths)]
    keys = {"pack_impl": pack_impl, "seq_length": seq_length, "seed": seed}
    keys["train_data_paths"] = [write(folder / str(at), docs) for at, docs in enumerate(corpora)]
    phases = [{"step": stop + step, **changes[step]} for step in sorted(changes)]
    first = make_plan(**keys, train_iters=stop)
    plan = resumed(first, stop, **keys, train_iters=90, data_phases=phases)
    rows = batches(plan)
    assert inputs_of(batches(first)) == inputs_of(rows[:stop])
    if pack_impl != "packed":
        seen = [token for batch in rows for row in batch.tokens.tolist() for token in row]
        for documents in corpora:  # one of a single token may be only a label
            assert_in_whole_epochs(seen, {ids[0] for ids in documents if len(ids) > 1})
        return
    for documents in corpora:
        assert_in_whole_epochs(inputs_of(rows), {token for ids in documents for token in ids})
    lasts = {ids[-1] for documents in corpora for ids in documents if ids}
    firsts = {ids[0] for documents in corpora for ids in documents if ids}
    for tokens, labels, _ in rows:
        for token, label in zip(tokens.ravel().tolist(), labels.ravel().tolist(), strict=True):
            assert label in firsts if token in lasts else label == token + 1


@pytest.mark.parametrize("pack_impl", PACK_IMPLS)
@settings(max_examples=8)
@given(st.lists(st.integers(2, 5), min_size=12, max_size=30), st.integers(1, 2**32 - 1))
def test_each_part_of_a_split_is_read_in_whole_epochs(tmp_path_factory, pack_impl, lengths, seed):
    assume(len(lengths) % 4 == 0)
    documents, quarter = numbered_documents(lengths), len(lengths) // 4
    prefix = write(tmp_path_factory.mktemp("split") / "a", documents)
    plan = make_plan(data_path=prefix, split="2,1,1", pack_impl=pack_impl, seed=seed)
    edges = list(accumulate([2 * quarter, quarter, quarter], initial=0))
    for at, split in enumerate(["train", "valid", "test"]):
        seen = inputs_of([Samples(plan, split, VOCAB_SIZE).read(np.arange(70))])
        members = {ids[0] for ids in documents[edges[at] : edges[at + 1]]}
        assert {ids[0] for ids in documents}.intersection(seen) == members
        assert_in_whole_epochs(seen, members)


@pytest.mark.parametrize("pack_impl", PACK_IMPLS[1:])
def test_documents_that_were_too_long_come_before_any_repeats(tmp_path, pack_impl):
    documents = numbered_documents([4, 9] * 10)
    keys = {"pack_impl": pack_impl, "allow_chopped": False, "train_iters": 40}
    phases = [{"step": 4, "seq_length": 9}]
    plan = make_plan(data_path=write(tmp_path / "a", documents), **keys, data_phases=phases)
    assert_in_whole_epochs(inputs_of(batches(plan)), {ids[0] for ids in documents})


def test_weights_hold_and_a_weight_of_0_gives_nothing(tmp_path):
    paths = [write(tmp_path / str(i), numbered_documents([7] * 9, 1000 * i + 1)) for i in range(3)]
    for weights in ([0, 1, 1], [0, 3, 1], [0, 0, 1]):
        plan = make_plan(train_data_paths=paths, train_data_weights=weights)
        counts = Counter(sample[0] // 1000 for sample in read(plan, range(200)))
        assert [counts[i] for i in range(3)] == [200 * w // sum(weights) for w in weights]


def test_a_file_that_is_listed_twice_is_read_as_one(tmp_path):
    a, b = (write(tmp_path / str(i), numbered_documents([7] * 9, 1000 * i + 1)) for i in range(2))
    for ending in ("bin", "idx"):
        shutil.copy(f"{a}.{ending}", tmp_path / f"copy.{ending}")
    seen = inputs_of(
        batches(make_plan(train_data_paths=[a, b, a, f"{tmp_path}/copy"], train_iters=80))
    )
    assert_in_whole_epochs(seen, set(range(1, 64)))
    assert sum(token < 1000 for token in seen) == 3 * len(seen) // 4


def test_train_epochs_reads_files_of_any_size_that_often_in_a_new_order(tmp_path):
    corpora = [numbered_documents([5] * n, 100 * n) for n in (4, 12)]
    keys = {"train_data_paths": [write(tmp_path / str(len(docs)), docs) for docs in corpora]}
    plan = make_plan(**keys, train_iters=None, train_epochs=2)
    seen = inputs_of(batches(plan))
    assert Counter(seen) == {token: 2 for docs in corpora for ids in docs for token in ids}
    assert seen[:80] != seen[80:]
    assert inputs_of(batches(resumed(plan, 9, **keys, train_iters=50)))[:160] == seen


@pytest.mark.parametrize("pack_impl", PACK_IMPLS)
def test_the_table_gives_the_epochs_that_are_read(tmp_path, pack_impl):
    documents = numbered_documents(np.random.default_rng(0).integers(2, 17, 2000).tolist())
    keys = {"pack_impl": pack_impl, "seq_length": 16, "train_iters": 1, "batch_size": 1000}
    plan = make_plan(data_path=write(tmp_path / "a", documents), **keys)
    read_share = len({ids[0] for ids in documents} & set(inputs_of(batches(plan)))) / 2000
    assert float(next(iter(describe_data(plan))).split()[-2]) == pytest.approx(read_share, abs=0.03)


def test_the_length_of_a_run_costs_no_memory_or_is_refused(tmp_path):
    keys = {"data_path": write(tmp_path / "a", numbered_documents([7] * 9)), "batch_size": 4096}
    samples = Samples(make_plan(**keys, train_iters=10**9), "train", VOCAB_SIZE)
    assert (samples.read(np.array([0, 10**10])).labels != IGNORED_LABEL).all()
    plan = make_plan(**keys, train_iters=10**9, sample_order="neox")
    with pytest.raises(UserError, match=r"GiB of memory, more than there is\. Lower train_iters"):
        Samples(plan, "train", VOCAB_SIZE).prepare(0)


def test_a_run_keeps_its_order_untold_and_cannot_change_it(tmp_path):
    keys = {"data_path": write(tmp_path / "a", numbered_documents([7] * 9))}
    stored = make_plan(**keys, sample_order="neox")
    assert read(resumed(stored, 3, **keys), range(40)) == read(stored, range(40))
    with pytest.raises(UserError, match=r"sample_order \(whole_epochs, was neox\)"):
        resumed(stored, 3, **keys, sample_order="whole_epochs")
