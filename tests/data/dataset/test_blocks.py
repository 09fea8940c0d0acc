"""Reading blocks: checksums, the cache on disk, and fetching ahead."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from milepost.core.errors import DamagedError, UnreachableError
from milepost.data.dataset import batches
from milepost.data.dataset.blocks import BlockReader, DiskCache, cache_for
from milepost.data.dataset.manifest import read_manifest
from milepost.data.dataset.tokens import Tokens
from milepost.storage.store import open_store
from support.numbered import numbered, segments_for
from support.runs import flip_a_byte


def watched(data, interfere=lambda content: content):
    """Notes each read of a shard, on its way through the store."""
    reads, read = [], data.read

    def noted(path, start=None, end=None):
        if start is None:
            return read(path)
        reads.append((path, start))
        return interfere(read(path, start, end))

    data.read = noted
    return reads


def read_all(data, disk=None):
    reader = BlockReader(data, stream := read_manifest(data, "manifest").train[0], disk)
    try:
        return reader.read(0, stream.tokens).ids.tolist()
    finally:
        reader.close()


@given(st.lists(st.tuples(st.integers(0, 2**22), st.booleans(), st.booleans()), min_size=1), st.data())
def test_any_stretch_of_stored_tokens_comes_back(triples, data):
    tokens = Tokens.join([Tokens(*map(np.array, zip(triple))) for triple in triples])
    start = data.draw(st.integers(0, len(triples)))
    stop = data.draw(st.integers(start, len(triples)))
    back = Tokens.from_bytes(tokens.to_bytes("uint32"), "uint32", len(triples), start, stop)
    assert list(zip(back.ids, back.ends, back.targets, strict=True)) == triples[start:stop]


@pytest.mark.parametrize("size", [2, 64, 65, 66, 1024, 1025, 1026])
def test_a_stream_comes_back_whole_wherever_it_ends(tmp_path, size):
    assert read_all(numbered(tmp_path, size)) == list(range(size))


def test_a_cached_block_is_not_fetched_again_unless_it_is_damaged(tmp_path, bucket):
    reads = watched(data := numbered(bucket, 641))
    disk = DiskCache(tmp_path, 10**6)
    assert read_all(data, disk) == read_all(data, disk) == list(range(641))
    assert len(reads) == 10
    flipped, emptied, *_ = tmp_path.iterdir()
    flip_a_byte(tmp_path, flipped.name)
    emptied.write_bytes(b"")
    assert read_all(data, disk) == read_all(data, disk) == list(range(641))
    assert len(reads) == 12


def test_the_cache_stays_within_its_bound_with_several_writers(tmp_path):
    caches = [DiskCache(tmp_path, 6400) for _ in range(8)]
    for number in range(200):
        caches[number % 8].put(f"{number}.block", bytes(100))
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= 6400
    assert caches[0].get("199.block") == bytes(100)


def test_a_cache_that_cannot_be_written_does_no_harm(tmp_path):
    (tmp_path / "file").touch()
    assert read_all(numbered(tmp_path / "data", 300), DiskCache(tmp_path / "file", 10**6)) == list(range(300))


def test_only_a_bucket_is_cached(tmp_path, bucket):
    assert cache_for(open_store(bucket), 1)
    assert not cache_for(open_store(bucket), 0)
    assert not cache_for(open_store(str(tmp_path)), 1)


@pytest.mark.parametrize("damage", ["flip", "delete", "truncate"])
def test_a_damaged_shard_is_named_and_never_trained_on(place, damage):
    data = numbered(place, 641)
    path = read_manifest(data, "manifest").shards[0].path
    if damage == "flip":
        flip_a_byte(place, path)
    else:
        data.delete(path) if damage == "delete" else data.write(path, data.read(path)[:10])
    with pytest.raises(DamagedError, match=f"{path} is missing or damaged at block"):
        read_all(data)


def test_one_bad_transfer_is_fetched_again(tmp_path):
    reads = watched(data := numbered(tmp_path, 65), lambda content: content if len(reads) > 1 else content[::-1])
    assert read_all(data) == list(range(65))
    assert len(reads) == 2


def test_a_fetch_that_failed_in_an_outage_is_tried_again(tmp_path):
    def down_at_first(content):
        if len(reads) == 1:
            raise UnreachableError("Down.", "Wait.")
        return content

    reads = watched(data := numbered(tmp_path, 65), down_at_first)
    reader = BlockReader(data, read_manifest(data, "manifest").train[0])
    with pytest.raises(UnreachableError):
        reader.read(0, 3)
    assert reader.read(0, 3).ids.tolist() == [0, 1, 2]
    reader.close()


@pytest.mark.parametrize("seq_len", [16, 24])
def test_each_block_is_asked_for_steps_ahead_also_where_a_window_turns_over(tmp_path, monkeypatch, seq_len):
    size = 64 * 1024 + 1  # four windows
    monkeypatch.setattr(batches, "_LOOKAHEAD_TOKENS", 4096)
    asked, request, step = {}, BlockReader._request, 0

    def noted(reader, block):
        asked.setdefault(block, step)
        return request(reader, block)

    monkeypatch.setattr(BlockReader, "_request", noted)
    reads = watched(data := numbered(tmp_path, size))
    source, needed = batches.Batches(data, segments_for([size], seq_len, rows=8)), {}
    for step in range(1, size // (8 * seq_len) * 3 // 4):
        for block in (source.at(step).rows[:, :-1] // 64).flat:
            needed.setdefault(block, step)
    source.close()
    assert all(asked[block] <= max(1, step - 10) for block, step in needed.items())
    assert len(reads) == len(set(reads))


def test_a_batch_that_is_made_ahead_is_the_one_that_is_asked_for(tmp_path):
    data, segments = numbered(tmp_path, 20_000), segments_for([20_000])
    ahead, plain = batches.Batches(data, segments), batches.Batches(data, segments)
    for step in (1, 2, 3, 9, 10, 2):
        assert ahead.at(step).rows.tolist() == plain.at(step, read_ahead=False).rows.tolist()
    ahead.close()
    plain.close()


def test_a_late_step_reads_only_its_own_blocks(tmp_path):
    reads = watched(data := numbered(tmp_path, 20_000))
    source = batches.Batches(data, segments_for([20_000]))
    source.at(3_000_000, read_ahead=False)
    source.close()
    assert 1 <= len(reads) <= 4
