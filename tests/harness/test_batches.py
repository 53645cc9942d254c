import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from harness.data.tokens import TrainingBatches, extend_digest, permute, validation_blocks

TOKENS = np.arange(1003, dtype=np.uint16)


@given(size=st.integers(1, 3000), key=st.integers(0, 2**64 - 1))
def test_permute_is_a_permutation(size, key):
    assert sorted(permute(np.arange(size, dtype=np.uint64), size, key)) == list(range(size))


def test_the_order_is_well_shuffled():
    order = permute(np.arange(10_000, dtype=np.uint64), 10_000, 1).astype(float)
    assert abs(np.corrcoef(order, np.arange(10_000))[0, 1]) < 0.03
    assert abs(np.corrcoef(order[1:], order[:-1])[0, 1]) < 0.03


def test_the_order_never_changes_between_releases():
    assert TrainingBatches(TOKENS, 10, 4, seed=0).starts(1).tolist() == [870, 790, 470, 270]
    assert TrainingBatches(TOKENS, 10, 4, seed=1).starts(1000).tolist() == [421, 701, 831, 911]


@given(seed=st.integers(0, 100), context=st.integers(1, 40))
def test_each_epoch_visits_each_block_once(seed, context):
    batches = TrainingBatches(TOKENS, context, 1, seed)
    for epoch in (1, 2, 3):
        starts = np.sort(TrainingBatches(TOKENS, context, batches.blocks, seed).starts(epoch))
        assert (np.diff(starts) == context).all()
        assert starts[0] < context
        assert len(TOKENS) - 2 * context <= starts[-1] + context < len(TOKENS)


def test_later_epochs_shift_the_boundaries_and_shuffle_anew():
    epochs = [TrainingBatches(TOKENS, 50, 19, 0).starts(step) for step in range(1, 6)]
    assert epochs[0].min() == 0
    assert len({starts.min() for starts in epochs}) > 2
    assert len({tuple(starts // 50) for starts in epochs}) == 5


def test_a_batch_is_a_stretch_of_one_stream_of_windows():
    small, large = TrainingBatches(TOKENS, 10, 30, 0), TrainingBatches(TOKENS, 10, 60, 0)
    assert np.array_equal(np.vstack([small(3), small(4)]), large(2))  # this one crosses an epoch's end
    assert (np.diff(large(2).astype(int)) == 1).all()
    assert large(2).shape == (60, 11)


def test_validation_is_spread_and_never_repeats():
    assert validation_blocks(TOKENS, 10, 40)[:, 0].tolist() == [0, 250, 500, 750]
    assert validation_blocks(TOKENS, 10, 10**9)[:, 0].tolist() == list(range(0, 1000, 10))


def test_the_digest_depends_on_the_order():
    a, b = TOKENS[:4], TOKENS[4:8]
    assert extend_digest(extend_digest("", a), b) != extend_digest(extend_digest("", b), a)


def test_any_step_of_nine_billion_tokens_needs_only_its_own_windows(tmp_path):
    with (tmp_path / "train.bin").open("wb") as file:
        file.truncate(18 * 10**9)
    batches = TrainingBatches(np.memmap(tmp_path / "train.bin", "<u2", "r"), 1024, 480, seed=0)
    starts = batches.starts(30_000)
    assert len(set(starts)) == 480
    assert 2**33 < starts.max() < 9 * 10**9 - 1024
    assert TrainingBatches(batches.tokens, 1024, 2, seed=0)(7_000_000).shape == (2, 1025)
