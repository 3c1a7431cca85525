"""Atomic writes, depth-limited JSON parsing, and the format version."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from evofit.utils.errors import EvofitError

type PathLike = str | os.PathLike[str]

FORMAT = 4

# Far above the depth that evofit writes, and far below the recursion limit.
MAX_JSON_DEPTH = 100
_NON_STRUCTURAL_BYTES = bytes(set(range(256)) - set(b'"[]{}'))


class WriteError(EvofitError, OSError):
    """A file could not be written."""

    @classmethod
    def from_os_error(cls, path: Path, error: OSError) -> WriteError:
        return cls(f"Cannot write {path}: {error.strerror or error}. Earlier files are intact.")


@contextmanager
def write_atomically(path: PathLike) -> Iterator[IO[bytes]]:
    """Yield a temporary file that replaces `path` on success."""
    if Path(path).is_dir():  # Windows would report a permission error
        raise WriteError(f"Cannot write {path}: it is a directory. Give a file name.")
    target = Path(path).resolve()  # so that a symlink is followed, not replaced
    temporary = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    try:
        if Path(path).exists() and not Path(path).is_file():  # a pipe or a device
            with Path(path).open("wb") as file:
                yield file
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with temporary.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            temporary.replace(target)
        finally:
            temporary.unlink(missing_ok=True)
    except OSError as error:
        raise WriteError.from_os_error(Path(path), error) from error


def parse_json(data: bytes, **options: Any) -> Any:
    """Call `json.loads`, but raise ValueError for nesting deeper than MAX_JSON_DEPTH."""
    bracket_count = data.count(b"[") + data.count(b"{")
    if bracket_count > MAX_JSON_DEPTH and _measure_depth(data) > MAX_JSON_DEPTH:
        raise ValueError(f"its data is nested more than {MAX_JSON_DEPTH} deep")
    return json.loads(data.decode("utf-8-sig"), **options)


def _measure_depth(data: bytes) -> int:
    unescaped = data.replace(rb"\\", b"").replace(rb"\"", b"")
    tokens = np.frombuffer(unescaped.translate(None, _NON_STRUCTURAL_BYTES), "S1")
    is_quote = tokens == b'"'
    brackets = tokens[~(is_quote | np.logical_xor.accumulate(is_quote))]  # outside strings
    steps = np.where((brackets == b"[") | (brackets == b"{"), np.int8(1), np.int8(-1))
    return int(steps.cumsum(dtype=np.int32).max(initial=0))


def check_format(header: Any, path: Path) -> None:
    version = header.get("evofit_format") if isinstance(header, dict) else None
    if type(version) is not int or version < 1:
        raise EvofitError(f"{path} is damaged, or was not written by evofit.")
    if version > FORMAT:
        raise EvofitError(
            f"{path} has format {version}, but this evofit reads up to {FORMAT}. Upgrade evofit."
        )
