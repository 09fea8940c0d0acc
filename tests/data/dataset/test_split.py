import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from milepost.data.dataset import routes, split
from milepost.data.dataset.tokens import Tokens


def divided(documents, share, run_length=1000):
    ids = np.array([token for document in documents for token in (*document, 0)], np.uint32)
    whole = Tokens(ids, ids == 0, np.ones(len(ids), bool))
    runs = [whole[start : start + run_length] for start in range(0, len(ids), run_length)]
    stats, parts = split.choose_split(lambda: split.documents_in(runs), share), []
    for number, run in enumerate(runs):
        no_copies = np.zeros(run.ends.sum() + 1, bool)
        route = routes.routing_of(run, number * run_length, stats.held_out, no_copies, validates=True)
        parts.append(routes.divide(run, route))
        assert routes.rejoin(parts[-1], route).to_bytes("uint32") == run.to_bytes("uint32")
    sides = [Tokens.join(side) for side in zip(*parts, strict=True)][:2]
    return stats, *(
        [tuple(part.tolist()) for part in np.split(side.ids, np.flatnonzero(side.ends) + 1)[:-1]] for side in sides
    )


MANY = [(number, number + 1, 7) for number in range(1, 5001)]


def test_the_share_is_held_out_in_whole_documents():
    _, train, validation = divided(MANY, 0.1)
    assert 430 < len(validation) < 570  # 500, give or take three standard deviations
    assert sorted(train + validation) == [(*document, 0) for document in MANY]


def test_a_document_keeps_its_side_when_others_are_added_or_reordered():
    few, more = divided(MANY[:2000], 0.1)[2], divided(MANY[::-1], 0.1)[2]
    assert set(few) == {document for document in more if document[0] <= 2000}


def test_copies_of_a_document_never_land_on_both_sides():
    _, train, validation = divided(MANY[:500] * 3, 0.1)
    assert validation
    assert not set(train) & set(validation)


def test_one_document_gives_its_tail():
    _, train, validation = divided([range(1, 1000)], 0.1)
    assert (train, validation) == ([tuple(range(1, 901))], [(*range(901, 1000), 0)])


def test_a_long_document_among_short_ones_gives_its_tail(monkeypatch):
    monkeypatch.setattr(split, "LONG_DOCUMENT", 500)
    _, train, validation = divided([*MANY[:300], range(1, 1000), *MANY[300:600]], 0.1, run_length=64)
    assert tuple(range(1, 901)) in train
    assert (*range(901, 1000), 0) in validation


def test_a_draw_that_takes_nothing_takes_one_document():
    assert len(divided(MANY[:30], 1e-9)[2]) == 1


@pytest.mark.parametrize("seed", range(20))
def test_a_draw_of_a_few_tiny_documents_is_topped_up(seed):
    lengths = np.random.default_rng(seed).choice([2, 400], size=200)
    documents = [(number + 1,) * length for number, length in enumerate(lengths)]
    _, train, validation = divided(documents * 2, 0.01)
    assert 0.002 <= sum(map(len, validation)) / sum(map(len, train + validation)) <= 0.1
    assert not set(train) & set(validation)
    assert sorted(validation) == sorted(divided(documents[::-1] * 2, 0.01)[2])


def test_no_share_holds_nothing_out():
    assert divided(MANY[:30], 0)[2] == []


@given(
    st.lists(st.lists(st.integers(1, 5), min_size=2, max_size=30), min_size=1, max_size=20),
    st.floats(0.001, 0.9),
    st.integers(1, 50),
)
def test_both_sides_get_tokens_none_is_lost_and_runs_make_no_difference(documents, share, run_length):
    stats, train, validation = divided(documents, share, run_length)
    assert train
    assert validation
    assert sorted(sum(train + validation, ())) == sorted(token for document in documents for token in (*document, 0))
    assert (train, validation) == divided(documents, share)[1:]
    assert (stats.documents, stats.content) == (len(documents), divided(documents[::-1], share)[0].content)
