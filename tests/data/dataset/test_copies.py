import hashlib
from unittest.mock import patch

from hypothesis import given, settings
from hypothesis import strategies as st

from milepost.data.dataset import deduplication


@settings(max_examples=30)
@given(st.lists(st.integers(0, 30), max_size=90), st.integers(3, 40), st.integers(0, 99))
def test_all_but_the_first_of_each_document_are_copies_however_they_are_batched(documents, batch, first):
    with patch.object(deduplication, "BATCH_DOCUMENTS", batch):
        found = deduplication.find_copies(int.from_bytes(hashlib.sha256(bytes([it])).digest()) for it in documents)
    expected = [it in documents[:number] for number, it in enumerate(documents)] + [False] * 150
    assert [number in found for number in range(len(expected))] == expected
    assert found.flags(first, 41).tolist() == expected[first : first + 41]
