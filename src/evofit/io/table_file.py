"""The interface that every file format implements."""

import lzma
import tarfile
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from compression import zstd
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import pyarrow as pa

from evofit.tables.frames import ParseOptions
from evofit.utils.errors import EvofitError

_DECOMPRESSION_ERRORS = (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError)
_ARCHIVE_ERRORS = (zipfile.BadZipFile, tarfile.TarError, NotImplementedError, UnicodeError)


@dataclass(frozen=True)
class ReadOptions:
    """The command-line options of the same names. None means that the value is detected."""

    encoding: str | None = None
    skip_rows: int | None = None
    header_rows: int | None = None


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException, *_DECOMPRESSION_ERRORS, *_ARCHIVE_ERRORS) as error:
        raise EvofitError(f"Cannot read {path}: {error}") from error


def make_no_rows_error(path: Path) -> EvofitError:
    return EvofitError(f"{path} has no rows of data.")


class TableFile(ABC):
    """An open table. `notes` for the user are complete after one full pass."""

    def __init__(self, path: Path) -> None:
        self.path, self.options = path, ParseOptions(source=path.name)
        self.notes: list[str] = []

    def read_frame(self) -> pd.DataFrame:
        with translate_read_errors(self.path):
            frame = self._read_frame()
        if frame.empty:
            raise make_no_rows_error(self.path)
        return frame

    def iterate_chunks(self) -> Iterator[pd.DataFrame]:
        """Yield the rows in order, a few megabytes at a time. Each call starts at the first."""
        is_empty = True
        with translate_read_errors(self.path):
            for chunk in self._iterate_chunks():
                if not chunk.empty:
                    is_empty = False
                    yield chunk
        if is_empty:
            raise make_no_rows_error(self.path)

    @abstractmethod
    def _read_frame(self) -> pd.DataFrame: ...

    @abstractmethod
    def _iterate_chunks(self) -> Iterator[pd.DataFrame]: ...
