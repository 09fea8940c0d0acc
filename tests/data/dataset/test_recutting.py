"""A change of `seq_len` in the middle of an epoch goes on with the text that is unseen."""

import tempfile
from contextlib import closing

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from milepost.core.order.segments import epochs_after, first_step_where
from milepost.core.order.shuffle import Order, Recut
from milepost.core.order.skips import lapsed, skips_for
from milepost.core.records import IGNORE
from milepost.data.dataset.batches import Batches
from support.numbered import numbered, segments_for

STEP_TOKENS = 96


def first_epoch(data, segments):
    """Each id is its own position. The epoch's last batch is cut off where the next epoch starts."""
    last = first_step_where(lambda step: epochs_after(segments, step) >= 1, segments[-1].after_step)
    with closing(Batches(data, segments)) as batches:
        rows = [row for step in range(1, last + 1) for row in zip(*batches.at(step), strict=True)]
    surplus = segments[-1].positions_after(last)[0] - segments[-1].epoch_rows[0]
    return rows[: len(rows) - surplus]


def inputs_of(rows):
    return np.concatenate([ids[:-1] for ids, _, _ in rows])


def is_unbroken(row):
    return (np.diff(row[0]) == 1).all()


def changed(size, *changes):
    """Each change is a number of steps, then the length and the seed that follow them."""
    segments, step = segments_for([size], 8, STEP_TOKENS // 8), 0
    for steps, seq_len, seed in changes:
        step += steps
        segments = segments_for([size], seq_len, STEP_TOKENS // seq_len, seed=seed, earlier=segments, step=step)
    return segments


CHANGES = st.tuples(st.integers(1, 8), st.sampled_from([4, 8, 12, 16, 32, 48]), st.integers(0, 1))


@settings(max_examples=25)
@given(st.integers(3000, 4000), st.lists(CHANGES, min_size=1, max_size=3))
@pytest.mark.slow
def test_an_epoch_has_its_text_once_whatever_lengths_it_goes_through(size, changes):
    with tempfile.TemporaryDirectory() as folder:
        rows = first_epoch(numbered(folder, size), changed(size, *changes))
    inputs = inputs_of(rows)
    assert len(set(inputs)) == len(inputs) > size - 48 * (1 + len(changes))
    for ids, targets, documents in rows:
        follows = np.diff(ids) == 1
        assert (targets[targets != IGNORE] == ids[:-1][targets != IGNORE] + 1).all()
        assert (targets[~follows] == IGNORE).all()
        assert (np.diff(documents)[~follows[:-1]] == 1).all()


def test_shorter_rows_are_all_unbroken(tmp_path):
    assert all(map(is_unbroken, first_epoch(numbered(tmp_path, 3000), changed(3000, (10, 4, 0)))))


@pytest.mark.slow
def test_only_the_last_rows_of_the_window_that_was_begun_are_joined(tmp_path):
    size = 3 * 256 * 64 + 1  # three windows
    rows = first_epoch(numbered(tmp_path, size), changed(size, (50, 32, 0)))
    assert sorted(inputs_of(rows)) == list(range(size - 1))
    flags = [is_unbroken(row) for row in rows[50 * 12 :]]
    assert flags.index(False) >= 2 * 256 * 64 // 32


@pytest.mark.parametrize("lengths", [[32], [16, 32], [4, 32]])
def test_a_schedule_leaves_its_longer_rows_in_one_piece(tmp_path, lengths):
    stages = [{"seq_len": seq_len, "after_steps": 10 * number} for number, seq_len in enumerate(lengths, 1)]
    segments = segments_for([3201], 8, STEP_TOKENS // 8, stages=stages)
    rows = first_epoch(numbered(tmp_path, 3201), segments)
    assert sorted(inputs_of(rows)) == list(range(3200))
    assert all(map(is_unbroken, rows))
    assert len({ids[0] // 32 for ids, _, _ in rows[:12]}) > 8  # The short rows are still mixed.
    for step in (0, 5, 10, 15):
        assert segments_for([3201], 8, 12, stages=stages, earlier=segments, step=step) == segments


def test_skipped_batches_stay_out_of_the_epoch_at_the_new_length(tmp_path):
    data, segments = numbered(tmp_path, 3201), segments_for([3201], 8, 12)
    skips = skips_for(segments, 5, 3, ())
    skipping = segments_for([3201], 8, 12, earlier=segments, step=5, skips=skips)
    longer = segments_for([3201], 16, 6, earlier=skipping, step=5, skips=skips)
    skipped = inputs_of(first_epoch(data, segments)[60:96])
    assert sorted([*inputs_of(first_epoch(data, longer)), *skipped]) == list(range(3200))
    assert not lapsed(longer, skips)


def test_rows_that_were_added_earlier_in_the_epoch_are_cut_anew_too():
    first = Order(key="k", rows=400)
    grown, position = first.grown(100, 600)
    seen = [*first.take(0, 100, 8), *grown.take(position, 150, 8)]
    recut = Recut(seq_len=16, earlier_seq_len=8, earlier_position=position + 150, earlier_rows_per_block=8)
    order, since = grown.cut_anew("k", 300, recut)
    stretches = [it for row in order.take(since, 300 - since, 4).tolist() for it in order.stretches(row, 16)]
    tokens = [token for row in seen for token in range(8 * row, 8 * row + 8)]
    tokens += [token for start, length in stretches for token in range(start, start + length)]
    assert len(set(tokens)) == len(tokens) >= 4800 - 2 * 16
