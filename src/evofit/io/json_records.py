"""JSON Lines, or a JSON array of objects. Cells become text, as in a CSV file.

Arrow's JSON reader is not used: it rejects a key whose type varies, and rounds long integers.
"""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import batched
from typing import Any

import pandas as pd

from evofit.io.streams import TextFile
from evofit.io.table_file import TableFile
from evofit.tables.cells import STRING_DTYPE
from evofit.tables.limits import check_memory, check_shape
from evofit.utils.errors import EvofitError

_COMMENT_MARKS = ("//", "#", "```")
_START = re.compile(r'(\s*(//|#|```).*[\r\n])*\s*(\[\s*)?\{\s*"')
_RECORDS_PER_CHUNK = 20_000
_BYTES_PER_CHARACTER = 10  # of a parsed JSON array


def is_json(start: str) -> bool:
    """Return whether a file that begins with the text `start` holds JSON objects."""
    return _START.match(start.replace("\r", "\n")) is not None


class JsonFile(TableFile):
    """A column per key, in order of appearance. The keys of nested objects are joined by dots."""

    def __init__(self, text: TextFile, *, is_chunked: bool) -> None:
        super().__init__(text.path)
        self._text, self.notes = text, text.notes
        # Every chunk needs all the columns, and a key may first occur in the last record.
        self._set_names(_collect_keys(self._iterate_records()) if is_chunked else {})

    def _set_names(self, names: Iterable[str]) -> None:
        self._names = list(names)
        check_shape(0, len(self._names))
        literal_columns = frozenset(self._names)
        self.options = self.options._replace(default_separator=".", literal_columns=literal_columns)

    def _read_frame(self) -> pd.DataFrame:
        frames, row_count, byte_count = [], 0, 0
        names: dict[str, None] = {}
        for records in batched(self._iterate_records(), _RECORDS_PER_CHUNK, strict=False):
            names |= _collect_keys(records)
            row_count += len(records)
            check_shape(row_count, len(names))
            check_memory(byte_count + 8 * row_count * len(names), f"Reading {self.path}")
            frames.append(_make_frame(records, list(names)))
            byte_count += int(frames[-1].memory_usage().sum())
        self._set_names(names)
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame()

    def _iterate_chunks(self) -> Iterator[pd.DataFrame]:
        size = max(min(_RECORDS_PER_CHUNK, 1_000_000 // max(len(self._names), 1)), 1)
        for records in batched(self._iterate_records(), size, strict=False):
            yield _make_frame(records, self._names)

    def _iterate_records(self) -> Iterator[dict[str, Any]]:
        with self._text.open() as file:
            for line_number, line in enumerate(file, self._text.first_line):
                text = line.strip()
                if not text or text.startswith(_COMMENT_MARKS):
                    continue
                if text.startswith("["):
                    text += "\n" + file.read()
                    check_memory(_BYTES_PER_CHARACTER * len(text), f"Reading {self.path}")
                yield from self._parse_records(text.removesuffix(","), line_number)

    def _parse_records(self, text: str, line_number: int) -> Iterator[dict[str, Any]]:
        try:
            parsed = json.loads(text)
            for record in parsed if isinstance(parsed, list) else [parsed]:
                if not isinstance(record, dict):
                    raise ValueError(f"got {record!r:.40}")
                is_nested = dict in map(type, record.values())
                yield dict(_flatten_object(record, "")) if is_nested else record
        except (ValueError, RecursionError) as error:
            line_number += getattr(error, "lineno", 1) - 1
            raise EvofitError(
                f"Line {line_number} of {self.path} is not a JSON object "
                f"({getattr(error, 'msg', error)}). Write one object per line, or one array."
            ) from None


def _collect_keys(records: Iterable[dict[str, Any]]) -> dict[str, None]:
    keys: dict[str, None] = {}
    for record in records:
        if not record.keys() <= keys.keys():
            keys |= dict.fromkeys(record)
    return keys


def _flatten_object(record: dict[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _flatten_object(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _format_value(value: Any) -> str | None:
    if value is None or type(value) is str:
        return value or None
    return repr(value) if type(value) in (int, float) else json.dumps(value, ensure_ascii=False)


def _make_frame(records: tuple[dict[str, Any], ...], names: list[str]) -> pd.DataFrame:
    columns = {name: [_format_value(record.get(name)) for record in records] for name in names}
    return pd.DataFrame(columns, range(len(records)), dtype=STRING_DTYPE)
