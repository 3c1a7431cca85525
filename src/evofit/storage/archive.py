"""A zip file of JSON and arrays. It contains no pickle, so reading it runs no code.

No entry is compressed or referenced twice, so reading needs memory proportional to the file size.
"""

import hashlib
import json
import math
import zipfile
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np

from evofit.storage.files import FORMAT, PathLike, check_format, parse_json, write_atomically
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError

_CONTENT_ENTRY, _DIGEST_ENTRY = "content.json", "digest.json"
_FIRST_FORMAT_WITH_DIGEST = 3
_HEADER_READERS = {
    (1, 0): np.lib.format.read_array_header_1_0,
    (2, 0): np.lib.format.read_array_header_2_0,
}
# An empty array takes no bytes, however long its other axes. Any file may have this product.
_MAX_EMPTY_ARRAY_EXTENT = 1_000_000


class _CorruptArchiveError(Exception):
    """Its message says what is wrong with an archive."""


def write_archive(path: PathLike, content: dict[str, Any]) -> None:
    """Write JSON data in which any value may also be a numeric NumPy array."""
    with write_atomically(path) as file, zipfile.ZipFile(file, "w") as archive:

        def encode_array(value: Any) -> Any:
            if isinstance(value, np.generic):
                return value.item()
            if not isinstance(value, np.ndarray):
                raise TypeError(f"{value!r} is neither JSON data nor an array")
            name = f"{len(archive.filelist)}.npy"
            with archive.open(name, "w", force_zip64=True) as entry:
                np.save(entry, value, allow_pickle=False)
            return {"$array": name}

        text = json.dumps({"evofit_format": FORMAT, **content}, default=encode_array)
        archive.writestr(_CONTENT_ENTRY, text)
        archive.writestr(_DIGEST_ENTRY, _compute_digest(archive))


def _compute_digest(archive: zipfile.ZipFile) -> bytes:
    """Hash all entries' CRCs. A zip tool updates an edited entry's CRC, but not this digest."""
    entries = sorted((e.filename, e.file_size, e.CRC) for e in archive.filelist)
    listing = json.dumps([entry for entry in entries if entry[0] != _DIGEST_ENTRY])
    return json.dumps(hashlib.sha256(listing.encode()).hexdigest()).encode()


def read_archive(path: PathLike) -> dict[str, Any]:
    path = Path(path)
    if path.is_dir():
        raise EvofitError(f"{path} is a directory. Did you mean {path / 'model.evofit'}?")
    if path.exists() and not path.is_file():
        raise EvofitError(f"{path} is a pipe or a device. Save its content as a file first.")
    with path.open("rb") as file:
        try:
            return _read_content(zipfile.ZipFile(file), path, file_size=file.seek(0, 2))
        except EvofitError, MemoryError:
            raise
        except Exception as error:  # zipfile and NumPy raise many types on malformed bytes
            detail = f": {error}" if isinstance(error, _CorruptArchiveError) else ""
            message = f"{path} is damaged, or was not written by evofit{detail}."
            raise EvofitError(message) from error


def _read_content(archive: zipfile.ZipFile, path: Path, file_size: int) -> dict[str, Any]:
    if any(entry.compress_type != zipfile.ZIP_STORED for entry in archive.filelist):
        raise _CorruptArchiveError("its entries are compressed")
    if sum(max(entry.file_size, entry.compress_size) for entry in archive.filelist) > file_size:
        raise _CorruptArchiveError("its entries declare more bytes than the file has")
    data = archive.read(_CONTENT_ENTRY)
    header = parse_json(data)
    check_format(header, path)
    unread = set(archive.namelist())
    has_digest = _DIGEST_ENTRY in unread or header["evofit_format"] >= _FIRST_FORMAT_WITH_DIGEST
    if has_digest and archive.read(_DIGEST_ENTRY) != _compute_digest(archive):
        raise _CorruptArchiveError("it was changed after it was saved")
    del header

    def decode_array(value: dict[str, Any]) -> Any:
        if value.keys() != {"$array"}:
            return value
        if (name := value["$array"]) not in unread:
            raise _CorruptArchiveError("an array is missing, or is referenced twice")
        unread.remove(name)
        # zipfile verifies the CRC only when an entry is read to its end.
        return _parse_array(archive.read(name), file_size)

    content: dict[str, Any] = parse_json(data, object_hook=decode_array)
    return content


def _parse_array(data: bytes, file_size: int) -> Array:
    """Parse .npy bytes. `np.load` would allocate whatever size the header declares."""
    stream = BytesIO(data)
    read_header = _HEADER_READERS[np.lib.format.read_magic(stream)]
    try:
        shape, fortran_order, dtype = read_header(stream)
    except MemoryError:  # raised by Python's parser for a too deeply nested expression
        raise _CorruptArchiveError("an array's header is malformed") from None
    extent = math.prod(max(length, 1) for length in shape)
    is_complete = math.prod(shape) * dtype.itemsize == len(data) - stream.tell()
    if not is_complete or extent > max(file_size, _MAX_EMPTY_ARRAY_EXTENT):
        raise _CorruptArchiveError("an array's shape does not match its size")
    # frombuffer rejects the object dtype.
    elements = np.frombuffer(data, dtype, offset=stream.tell())
    array = elements.reshape(shape, order="F" if fortran_order else "C")
    return array.astype(dtype.newbyteorder("="))
