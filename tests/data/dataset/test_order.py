"""The order of the rows, end to end."""

import math
import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from milepost.core.errors import BadInputError
from milepost.core.order.segments import apportion
from milepost.core.order.skips import skips_for
from milepost.data.dataset.batches import Batches
from support.numbered import PART, numbered, segments_for


def rows_at(data, segments, steps):
    batches = Batches(data, segments)
    try:
        return np.concatenate([batches.at(step).rows for step in steps])
    finally:
        batches.close()


@settings(max_examples=25)
@given(st.integers(30, 60), st.integers(2, 100), st.integers(0, 99), st.integers(1, 7), st.integers(0, 9))
def test_every_row_is_trained_on_once_an_epoch_in_a_new_order(epoch_rows, seq_len, spare, batch_rows, seed):
    size = epoch_rows * seq_len + 1 + spare % seq_len
    with tempfile.TemporaryDirectory() as folder:
        segments = segments_for([size], seq_len, batch_rows, seed=seed)
        rows = rows_at(numbered(folder, size), segments, range(1, 2 + 2 * epoch_rows // batch_rows))
    expected = [list(range(row * seq_len, (row + 1) * seq_len + 1)) for row in range(epoch_rows)]
    first, second = rows[:epoch_rows].tolist(), rows[epoch_rows : 2 * epoch_rows].tolist()
    assert sorted(first) == sorted(second) == expected
    assert expected != first != second


def test_a_batch_is_a_pure_function_of_its_step(tmp_path):
    data, segments = numbered(tmp_path, 900, 500), segments_for([900, 500], weights=(3, 1))
    steps = [*range(1, 40), 3_000_000]
    in_order = rows_at(data, segments, steps)
    assert (in_order == np.concatenate([rows_at(data, segments, [step]) for step in steps[::-1]][::-1])).all()


@given(st.lists(st.floats(1e-4, 100), min_size=1, max_size=20), st.integers(0, 10**12), st.integers(0, 10**6))
def test_any_stretch_of_a_mixture_is_within_the_stated_rows_of_its_weights(weights, start, length):
    taken = np.subtract(apportion(start + length, weights), apportion(start, weights))
    assert taken.sum() == length
    assert taken.min() >= 0
    assert np.abs(taken - length * np.divide(weights, sum(weights))).max() <= math.ceil(math.log2(len(weights))) + 1e-6


def test_batches_follow_the_weights_and_a_small_source_repeats(tmp_path):
    sizes = [4001, 81, 4001]
    rows = rows_at(numbered(tmp_path, *sizes), segments_for(sizes, weights=(0.7, 0.2, 0.1)), range(1, 51))
    assert np.bincount(rows[:, 0] // PART).tolist() == [140, 40, 20]
    assert np.unique(rows[rows[:, 0] // PART == 1, 0], return_counts=True)[1].tolist() == [4] * 10


@pytest.mark.parametrize("weights", [(1,), (2, 1)])
def test_an_offset_starts_where_an_earlier_stage_ended(tmp_path, weights):
    data = numbered(tmp_path, *(sizes := [2000] * len(weights)))
    unbroken = rows_at(data, segments_for(sizes, weights=weights), range(1, 21))
    later = rows_at(data, segments_for(sizes, weights=weights, offset=10 * 32), range(1, 11))
    assert (later == unbroken[40:]).all()
    assert not set(later[:, 0]) & set(unbroken[:40, 0])


def test_a_new_batch_size_or_mixture_goes_on_with_unseen_rows_and_keeps_the_past(tmp_path):
    data = numbered(tmp_path, *(sizes := [2000, 2000]))
    first = segments_for(sizes, weights=(1, 1))
    both = segments_for(sizes, rows=10, weights=(4, 1), earlier=first, step=10)
    rows = rows_at(data, both, range(1, 21))
    assert (rows[:40] == rows_at(data, first, range(1, 11))).all()
    assert len(set(rows[:, 0])) == 140
    assert np.bincount(rows[40:, 0] // PART).tolist() == [80, 20]
    assert both[-1].tokens_after(20) == 140 * 8


def test_an_unchanged_config_adds_no_segment():
    assert segments_for([2000], earlier=(first := segments_for([2000])), step=10) == first


def test_skipped_batches_are_passed_over(tmp_path):
    data, segments = numbered(tmp_path, 2000), segments_for([2000])
    skipping = segments_for([2000], earlier=segments, step=5, skips=skips_for(segments, 5, 3, ()))
    assert (rows_at(data, skipping, [5, 6, 7]) == rows_at(data, segments, [5, 9, 10])).all()


def test_a_batch_numbers_the_documents_of_each_row(tmp_path):
    batch = (batches := Batches(numbered(tmp_path, 2000), segments_for([2000], seq_len=25))).at(1)
    batches.close()
    assert (batch.documents == batch.rows[:, :-1] // 10 - batch.rows[:, :1] // 10).all()
    assert (batch.targets == batch.rows[:, 1:]).all()


def test_a_source_shorter_than_a_row_is_refused():
    with pytest.raises(BadInputError, match="/part-1 gives 8 training tokens, and one row needs 9"):
        segments_for([100, 8], weights=(1, 1))
