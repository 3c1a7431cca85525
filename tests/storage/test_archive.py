"""Corrupt and edited archives are rejected, with bounded memory."""

import json
import os
import struct
import tracemalloc
import zipfile
from io import BytesIO

import numpy as np
import pytest

from evofit import SSE, EvofitError
from evofit.storage import read_archive, write_archive
from evofit.storage.estimator_params import deserialize_params, serialize_params
from evofit.storage.files import MAX_JSON_DEPTH, parse_json
from evofit.storage.run_directory import read_journal

ARRAYS = [
    np.asfortranarray(np.arange(6.0).reshape(2, 3)),
    np.array(3, np.int8),
    np.empty((4, 0), np.float32),
    np.array([True, False]),
    np.array(["a", "bc"]),
]
CONTENT = {"name": "x", "nested": {"arrays": ARRAYS}}
ARRAY_REFERENCE = {"$array": "0.npy"}


def make_npy(shape, descr="<f8", data=b""):
    header = f"{{'descr': {descr!r}, 'fortran_order': False, 'shape': {shape}}}".encode()
    return b"\x93NUMPY\x01\x00" + struct.pack("<H", len(header)) + header + data


def make_zip(entries, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(stream := BytesIO(), "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return stream.getvalue()


def read_zip(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def make_format_2_archive(value, array=b"", **options):
    index = json.dumps({"evofit_format": 2, "x": value})
    return make_zip({"content.json": index, "0.npy": array}, **options)


def set_declared_size(data, size):
    at = data.rindex(b"PK\x01\x02") + 20
    return data[:at] + struct.pack("<II", size, size) + data[at + 8 :]


def is_intact(content):
    pairs = zip(content["nested"]["arrays"], ARRAYS, strict=True)
    return content["name"] == "x" and all(
        a.dtype == b.dtype and np.array_equal(a, b) for a, b in pairs
    )


def test_read_archive_returns_writable_arrays_in_their_layout(tmp_path):
    write_archive(tmp_path / "a", CONTENT | {"swapped": np.arange(3, dtype=">i4")})
    content = read_archive(tmp_path / "a")
    assert is_intact(content)
    flags = content["nested"]["arrays"][0].flags
    assert flags.writeable and flags.aligned and flags.f_contiguous
    assert content["swapped"].dtype.isnative and content["swapped"].tolist() == [0, 1, 2]


MALFORMED = {
    "compressed": lambda: make_format_2_archive(
        ARRAY_REFERENCE,
        make_npy((2_500_000,), data=bytes(20_000_000)),
        compression=zipfile.ZIP_DEFLATED,
    ),
    "large header": lambda: make_format_2_archive(ARRAY_REFERENCE, make_npy((10**9,))),
    "large elements": lambda: make_format_2_archive(ARRAY_REFERENCE, make_npy((1,), "<U500000000")),
    "many empty rows": lambda: make_format_2_archive(ARRAY_REFERENCE, make_npy((10**12, 0))),
    "many empty elements": lambda: make_format_2_archive(
        ARRAY_REFERENCE, make_npy((10**12,), "<U0")
    ),
    "negative shape": lambda: make_format_2_archive(
        ARRAY_REFERENCE, make_npy((-1, -1), data=bytes(8))
    ),
    "deep header": lambda: make_format_2_archive(ARRAY_REFERENCE, make_npy("-" * 9000 + "1")),
    "objects": lambda: make_format_2_archive(ARRAY_REFERENCE, make_npy((1,), "|O", bytes(8))),
    "large entry": lambda: set_declared_size(
        make_format_2_archive(ARRAY_REFERENCE, make_npy((0,))), 4 * 10**9
    ),
    "shared array": lambda: make_format_2_archive(
        [ARRAY_REFERENCE] * 2000, make_npy((10**4,), data=bytes(80_000))
    ),
    "deep JSON": lambda: make_zip({"content.json": "[" * 200_000}),
    "no version": lambda: make_zip({"content.json": '{"evofit_format": true}'}),
    "empty": lambda: b"",
}


@pytest.mark.parametrize("kind", MALFORMED)
def test_malformed_archive_is_rejected_with_bounded_memory(tmp_path, kind):
    (tmp_path / "a").write_bytes(MALFORMED[kind]())
    tracemalloc.start()
    try:
        with pytest.raises(EvofitError, match="damaged"):
            read_archive(tmp_path / "a")
        assert tracemalloc.get_traced_memory()[1] < 5e6
    finally:
        tracemalloc.stop()


def test_digest_detects_edits_but_allows_repacking(tmp_path):
    write_archive(path := tmp_path / "a", CONTENT)
    entries = read_zip(path)
    path.write_bytes(make_zip(dict(reversed(entries.items()))))
    assert is_intact(read_archive(path))
    edited = entries["content.json"].replace(b'"x"', b'"y"')
    for change in ({"content.json": edited}, {"0.npy": entries["3.npy"]}):
        path.write_bytes(make_zip(entries | change))
        with pytest.raises(EvofitError, match="changed after it was saved"):
            read_archive(path)


def mutate_bytes(data, rng):
    start = rng.integers(len(data))
    length = rng.choice([1, 2, 4, 8, 40])
    replacements = [rng.bytes(length), b"\xff" * length, bytes(length), b"9" * length, b""]
    return (
        data[:start] + replacements[rng.integers(5)] + data[start + length * (rng.random() < 0.8) :]
    )


def test_fuzzed_archive_is_rejected_or_intact(tmp_path):
    write_archive(path := tmp_path / "a", CONTENT)
    data, rng, rejected_count = path.read_bytes(), np.random.default_rng(0), 0
    for _ in range(1500):
        path.unlink()  # overwriting waits for the disk
        path.write_bytes(mutate_bytes(data, rng))
        try:
            assert is_intact(read_archive(path))
        except EvofitError:
            rejected_count += 1
    assert rejected_count > 1000


def test_fuzzed_entries_with_valid_checksums_raise_only_our_error(tmp_path):
    entries = {"content.json": json.dumps({"evofit_format": 2, "x": [ARRAY_REFERENCE]}).encode()}
    entries["0.npy"] = make_npy((2, 3), data=bytes(48))
    path, rng, rejected_count = tmp_path / "a", np.random.default_rng(0), 0
    for name in list(entries) * 500:
        path.unlink(missing_ok=True)
        path.write_bytes(make_zip(entries | {name: mutate_bytes(entries[name], rng)}))
        try:
            read_archive(path)
        except EvofitError:
            rejected_count += 1
    assert 500 < rejected_count < 1000


def test_directory_and_pipe_paths_are_rejected(tmp_path):
    with pytest.raises(EvofitError, match="is a directory"):
        read_archive(tmp_path)
    with pytest.raises(EvofitError, match="is a directory"):
        write_archive(tmp_path, {})
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        with pytest.raises(EvofitError, match="is a pipe"):
            read_archive(tmp_path / "pipe")


def test_json_depth_ignores_brackets_in_strings(tmp_path):
    value = ["\\", "[" * 500, '"', "{" * 500, '\\"]]]']
    for _ in range(MAX_JSON_DEPTH - 1):
        value = ["]\\", value]
    assert parse_json(json.dumps(value).encode()) == value
    (tmp_path / "journal").write_text(json.dumps({"kind": "trial", "x": value}) + "\n")
    with pytest.raises(EvofitError, match="Line 1"):
        read_journal(tmp_path / "journal")


def test_serialize_params_preserves_dict_key_types(tmp_path):
    params = {
        "column_types": {"store": "category", 3: "number", "3": "text", ("a", 1): "date"},
        "nested": [{"$array": {"algorithm": None, "items": {np.int64(2): 0.5}}}, {}],
        "optimizer": SSE(population=8),
    }
    write_archive(tmp_path / "a", {"params": serialize_params(params | {"live": {"f": len}})})
    assert deserialize_params(read_archive(tmp_path / "a")["params"]) == params
    for damaged in ([], {"x": {"items": [[1]]}}, {"optimizer": {"algorithm": "X"}}):
        with pytest.raises(EvofitError, match="damaged"):
            deserialize_params(damaged)
