"""Parquet files. Each column keeps its Arrow type, so that `--keep` can copy it exactly."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from evofit.io.table_file import TableFile
from evofit.tables.cells import STRING_DTYPE
from evofit.tables.frames import NULLABLE_INTEGER_DTYPES
from evofit.tables.limits import check_memory, check_shape

_CELLS_PER_CHUNK = 1_000_000
_MAX_NANOSECOND_MICROS = 2**63 // 1000


class ParquetFile(TableFile):
    """`stream` is the content of `stored_path`, which may be compressed or archived."""

    def __init__(self, path: Path, stored_path: Path, stream: IO[bytes]) -> None:
        super().__init__(path)
        self._source: Path | pa.Buffer = stored_path
        if type(stream) is not io.BufferedReader:  # Parquet needs random access
            check_memory(stream.seek(0, io.SEEK_END), f"Reading {path}")
            stream.seek(0)
            self._source = pa.py_buffer(stream.read())
        # Registers pandas' extension types. Without them, a period is read as an integer.
        pa.array(pd.PeriodIndex([], freq="M").array)
        self._int96_unit = "us"
        with self._open_file() as file:
            self._shape = file.metadata.num_rows, file.metadata.num_columns
            check_shape(0, self._shape[1])
            metadata = json.loads((file.schema_arrow.metadata or {}).get(b"pandas", "{}"))
            self._index_columns = metadata.get("index_columns", [])
            self._int96_unit = "ns" if _fits_nanoseconds(file) else "us"

    def _open_file(self, **options: Any) -> pq.ParquetFile:
        source = self._source if isinstance(self._source, Path) else pa.BufferReader(self._source)
        return pq.ParquetFile(source, coerce_int96_timestamp_unit=self._int96_unit, **options)

    def _read_frame(self) -> pd.DataFrame:
        check_shape(*self._shape)
        check_memory(16 * self._shape[0] * self._shape[1], f"Reading {self.path}")
        with self._open_file() as file:
            return self._convert_table(file.read(), 0)

    def _iterate_chunks(self) -> Iterator[pd.DataFrame]:
        first_row = 0
        with self._open_file(pre_buffer=False) as file:
            for batch in file.iter_batches(max(_CELLS_PER_CHUNK // max(self._shape[1], 1), 100)):
                yield self._convert_table(pa.Table.from_batches([batch]), first_row)
                first_row += len(batch)

    def _convert_table(self, table: pa.Table, first_row: int) -> pd.DataFrame:
        """Convert by the Arrow schema alone: tools that edit a file leave pandas' metadata stale.

        A named pandas index becomes the first column, and an unnamed one is dropped.
        """
        frame = table.to_pandas(types_mapper=_get_pandas_dtype, ignore_metadata=True)
        for index in reversed(self._index_columns):
            if isinstance(index, dict):  # a RangeIndex, which is stored as its bounds
                labels = range(index["start"], index["stop"], index["step"])
                name = index["name"]
                if name is not None and name not in frame and len(labels) == self._shape[0]:
                    rows = first_row + np.arange(len(frame))
                    frame.insert(0, name, labels.start + labels.step * rows)
            elif index in frame:
                cells = frame.pop(index)
                if not index.startswith("__index_level_"):
                    frame.insert(0, index, cells)
        return frame


def _fits_nanoseconds(file: pq.ParquetFile) -> bool:
    """Return whether all INT96 timestamps are from 1677 to 2262; others wrap as nanoseconds."""
    columns = [column for column in file.schema if column.physical_type == "INT96"]
    if any(column.path != column.name for column in columns):  # nested
        return False
    for batch in file.iter_batches(columns=[column.name for column in columns]) if columns else ():
        for cells in batch.columns:
            if (pc.max(pc.abs(cells.cast(pa.int64()))).as_py() or 0) >= _MAX_NANOSECOND_MICROS:
                return False
    return True


def _get_pandas_dtype(arrow_type: pa.DataType) -> Any:
    """Return a lossless dtype that is independent of the chunk's nulls, or None for the default."""
    if arrow_type in (pa.int64(), pa.uint64()):
        return NULLABLE_INTEGER_DTYPES[arrow_type]
    if arrow_type in (pa.string(), pa.large_string(), pa.string_view()):
        return STRING_DTYPE
    types = pa.types
    tests = (types.is_floating, types.is_timestamp, types.is_duration, types.is_dictionary)
    is_native = any(test(arrow_type) for test in tests) or isinstance(arrow_type, pa.ExtensionType)
    return None if is_native else pd.ArrowDtype(arrow_type)
