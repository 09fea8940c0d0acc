"""Writes documents and tokens in each format, with the field's own libraries where there are any."""

import base64
import bz2
import csv
import gzip
import io
import json
import lzma
import random
import struct

import numpy as np
import pyarrow
import pyarrow.ipc
import pyarrow.parquet

TEXTS = [
    "Plain words, with a comma; and a semicolon.",
    'A "quoted" word,\na second line,\tand a tab.',
    "Déjà vu: 漢字, 🙂, and a line\u2028separator.",
    "  Spaces at both ends  ",
    "12345",
]

COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


def records_of(texts):
    return [{"id": number, "url": "https://example.org", "text": text} for number, text in enumerate(texts)]


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def delimited(records, delimiter=",", header=True):
    writer = csv.DictWriter(text := io.StringIO(), list(records[0]), delimiter=delimiter, lineterminator="\n")
    if header:
        writer.writeheader()
    writer.writerows(records)
    return text.getvalue().encode()


def parquet(records, **options):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO(), **options)
    return file.getvalue()


def arrow(records, new=pyarrow.ipc.new_file):
    table = pyarrow.Table.from_pylist(records)
    with new(file := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return file.getvalue()


WRITERS = {
    "lines.jsonl": jsonl,
    "array.json": lambda records: json.dumps(records).encode(),
    "indented.json": lambda records: json.dumps(records, indent=2).encode(),
    "c4.json": jsonl,
    "table.csv": delimited,
    "table.tsv": lambda records: delimited(records, "\t"),
    "table.parquet": lambda records: parquet(records, row_group_size=2),
    "file.arrow": arrow,
    "stream.arrow": lambda records: arrow(records, pyarrow.ipc.new_stream),
}


PICTURE = base64.b64encode(random.Random(0).randbytes(1500)).decode()


def notebook(prose, code):
    """As Jupyter saves it. The code has drawn a picture."""
    drawn = {"output_type": "display_data", "metadata": {}, "data": {"image/png": PICTURE}}
    cells = [
        {"cell_type": "markdown", "metadata": {}, "source": prose.splitlines(keepends=True)},
        {"cell_type": "code", "metadata": {}, "source": code.splitlines(keepends=True), "outputs": [drawn]},
    ]
    return json.dumps({"cells": cells, "metadata": {}, "nbformat": 4, "nbformat_minor": 4}, indent=1).encode()


def wiki_articles(texts):
    tag = '<doc id="{0}" url="https://example.org/wiki?curid={0}" title="Page {0}">'
    return "".join(f"{tag.format(number)}\n{text}\n\n</doc>\n" for number, text in enumerate(texts)).encode()


def npy(ids):
    np.save(file := io.BytesIO(), ids)
    return file.getvalue()


def llmc(ids, wide=False):
    header = np.zeros(256, "<i4")
    header[:3] = (20240801, 7, len(ids)) if wide else (20240520, 1, len(ids))
    return header.tobytes() + np.array(ids, "<u4" if wide else "<u2").tobytes()


def megatron(documents, dtype="<u2"):
    """The `.bin` and the `.idx`. Each document is stored as two sequences."""
    lengths = [length for ids in documents for length in (len(ids) // 2, len(ids) - len(ids) // 2)]
    offsets = np.cumsum([0, *lengths[:-1]]) * np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, {"<u2": 8, "<i4": 4}[dtype], len(lengths), len(documents) + 1)
    arrays = np.array(lengths, "<i4"), offsets.astype("<i8"), np.arange(0, len(lengths) + 1, 2, dtype="<i8")
    return np.concatenate(documents).astype(dtype).tobytes(), header + b"".join(array.tobytes() for array in arrays)


def write(folder, files):
    """Files by their paths. Returns the first."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder / next(iter(files))
