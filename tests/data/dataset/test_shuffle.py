import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from milepost.core.order.shuffle import Order, Shuffle

shuffles = st.builds(Shuffle, st.text(max_size=4), st.integers(1, 300), st.integers(1, 40), st.integers(1, 9))


@given(shuffles, st.integers(0, 10**9))
@pytest.mark.slow
def test_every_row_is_seen_exactly_once_an_epoch(shuffle, epoch):
    assert sorted(shuffle.take(epoch * shuffle.rows, shuffle.rows)) == list(range(shuffle.rows))


@given(st.integers(40, 700), st.integers(1, 40), st.integers(2, 9))
def test_each_epoch_and_each_key_has_a_new_order(rows, rows_per_block, window_blocks):
    epochs = [Shuffle(key, rows, rows_per_block, window_blocks).take(0, 3 * rows).reshape(3, rows) for key in "ab"]
    assert len({tuple(order) for order in np.concatenate(epochs)}) == 6


@given(shuffles, st.integers(0, 700), st.integers(0, 700))
def test_a_stretch_does_not_depend_on_where_reading_began(shuffle, position, count):
    assert shuffle.take(position, count).tolist() == shuffle.take(0, position + count)[position:].tolist()


def test_batches_are_well_mixed_when_the_corpus_is_sorted_by_topic():
    rows, topics, batch = 1_000_000, 10, 256  # a billion tokens, in rows of 1,024
    batches = Shuffle("0/0", rows, 64).take(0, 1000 * batch).reshape(-1, batch) * topics // rows
    shares = np.array([np.bincount(topic_of_row, minlength=topics) for topic_of_row in batches]) / batch
    # A perfect shuffle gives the binomial spread. Drawing from 256 blocks multiplies that by the root of two.
    assert shares.std() < 1.6 * np.sqrt(0.1 * 0.9 / batch)
    assert shares.min() > 0


def test_a_window_needs_few_blocks():
    assert len(set(Shuffle("0/0", 1_000_000, 64).take(0, 16_000) // 64)) <= 256


# With one row in a block, these sizes have up to four windows.
@given(st.integers(1, 900), st.lists(st.tuples(st.floats(0, 0.9), st.integers(0, 300)), max_size=4), st.integers(1, 50))
@pytest.mark.slow
def test_an_epoch_has_each_row_once_through_new_seeds_and_added_rows(rows, changes, batch):
    order, position, taken = Order(key="first", rows=rows), 0, []

    def read(until):
        for start in range(position, until, batch):
            taken.extend(order.take(start, min(batch, until - start), 1))
        return until

    for number, (share, added) in enumerate(changes):
        position = read(position + int(share * (order.rows - position)))
        order = order.grown(position, order.rows + added)[0] if added else order.reshuffled(position, str(number))
    read(2 * order.rows)
    assert sorted(taken[: order.rows]) == sorted(taken[order.rows :]) == list(range(order.rows))
