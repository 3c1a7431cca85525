"""A run directory: its settings, journal, checkpoints and writer lock."""

import hashlib
import json
import os
import re
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from evofit.storage.archive import read_archive, write_archive
from evofit.storage.files import (
    FORMAT,
    PathLike,
    WriteError,
    check_format,
    parse_json,
    write_atomically,
)
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError

type Record = dict[str, Any]

HEADER_FILENAME, JOURNAL_FILENAME = "run.json", "journal.jsonl"
_HASH_PATTERN = re.compile("[0-9a-f]{16,}")


def read_journal(path: Path) -> tuple[list[Record], int]:
    """Return the complete records and their size in bytes. An unterminated last line is ignored."""
    data = path.read_bytes() if path.exists() else b""
    size = data.rfind(b"\n") + 1
    records = []
    for number, line in enumerate(data[:size].splitlines(), 1):
        try:
            record = parse_json(line)
        except ValueError:
            record = None
        if not isinstance(record, dict) or not isinstance(record.get("kind"), str):
            raise EvofitError(f"Line {number} of {path} is damaged. Delete that line to continue.")
        records.append(record)
    return records, size


class Journal:
    """An append-only JSON Lines file that stays readable if a write is interrupted."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.existing_records, size = read_journal(path)
        self._file = path.open("ab", buffering=0)
        self._file.truncate(size)
        self._sync_time = 0.0

    def append_record(self, record: Record) -> None:
        data = json.dumps(record, separators=(",", ":")).encode() + b"\n"
        try:
            while data:
                data = data[self._file.write(data) :]
            # The write survives a kill. fsync is for power loss, and is too slow for every trial.
            if time.monotonic() - self._sync_time > 1:
                os.fsync(self._file.fileno())
                self._sync_time = time.monotonic()
        except OSError as error:
            raise WriteError.from_os_error(self._path, error) from error

    def close(self) -> None:
        self._file.close()


@dataclass
class RunRecords:
    """A run's settings and journal, from a run directory or from memory."""

    job: str
    settings: Record
    journal: list[Record] = field(default_factory=list)

    def get_active_records(self) -> list[Record]:
        """Return the records since the last "restart" record, which invalidates earlier ones."""
        restarts = [i for i, record in enumerate(self.journal) if record["kind"] == "restart"]
        return self.journal[restarts[-1] if restarts else 0 :]

    def select_records(self, kind: str) -> list[Record]:
        return [record for record in self.get_active_records() if record["kind"] == kind]

    def get_latest_record(self, kind: str) -> Record:
        return next(reversed(self.select_records(kind)), {})


def read_run(path: PathLike) -> RunRecords:
    """Read a run directory without locking it, so the run may still be in progress."""
    header = _read_header(Path(path))
    journal, _ = read_journal(Path(path, JOURNAL_FILENAME))
    return RunRecords(header["job"], header["settings"], journal)


def _read_header(directory: Path) -> Record:
    if not (path := directory / HEADER_FILENAME).is_file():
        raise EvofitError(f"{directory} is not a run directory: it has no {HEADER_FILENAME}.")
    try:
        header: Record = parse_json(path.read_bytes())
    except ValueError:
        header = {}
    check_format(header, path)
    if not (isinstance(header.get("job"), str) and isinstance(header.get("settings"), dict)):
        raise EvofitError(f"{path} is damaged: it lacks the job or its settings.")
    return header


def compute_fingerprint(*arrays: Array | None) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        if array is not None:
            digest.update(f"{array.shape}{array.dtype}".encode())
            digest.update(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()[:16]


class RunDirectory:
    """Holds the directory's lock until closed. If `path` is None, records stay in memory.

    Attributes:
        stored_settings: the settings of the run being resumed; empty for a new run.
        format_version: that of the stored header; FORMAT for a new run.
    """

    def __init__(self, path: PathLike | None, job: str) -> None:
        self.path = None if path is None else Path(path)
        self.records = RunRecords(job, {})
        self.stored_settings: Record = {}
        self.format_version = FORMAT
        self._journal: Journal | None = None
        self._lock: Any = None
        if self.path is not None:
            self._acquire_lock(self.path)
            try:
                self._load_header(self.path)
            except BaseException:
                self.close()
                raise

    def _acquire_lock(self, path: Path) -> None:
        from filelock import FileLock, Timeout

        lock = FileLock(path / ".lock", timeout=0)
        try:
            path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise EvofitError(
                f"Another run is writing to {path}. Wait for it, or choose another directory."
            ) from None
        except OSError as error:
            raise WriteError.from_os_error(path, error) from error
        self._lock = lock

    def _load_header(self, path: Path) -> None:
        if (path / HEADER_FILENAME).exists() or (path / JOURNAL_FILENAME).exists():
            header = _read_header(path)
            _check_unchanged(path, {"job": header["job"]}, {"job": self.records.job})
            self.stored_settings, self.format_version = header["settings"], header["evofit_format"]

    def begin_run(self, settings: Record) -> None:
        """Start the run, or resume it if `settings` equal the stored settings. Idempotent."""
        self.records.settings = settings = json.loads(json.dumps(settings))
        if self.path is None:
            return
        if self.stored_settings:
            self.check_settings_unchanged(settings)
        else:
            self._write_header(settings)
        if self._journal is None:
            self._journal = Journal(self.path / JOURNAL_FILENAME)
            self.records.journal = self._journal.existing_records

    def check_settings_unchanged(self, settings: Record) -> None:
        """Raise an error that names the differences from the stored settings, if there are any."""
        if self.path is not None:
            _check_unchanged(self.path, self.stored_settings, json.loads(json.dumps(settings)))

    def replace_settings(self, settings: Record) -> None:
        """Overwrite the stored settings in the current format, before or after `begin_run`."""
        settings = json.loads(json.dumps(settings))
        self._write_header(settings)
        self.stored_settings = self.records.settings = settings
        self.format_version = FORMAT

    def _write_header(self, settings: Record) -> None:
        if self.path is not None:
            header = {"evofit_format": FORMAT, "job": self.records.job, "settings": settings}
            with write_atomically(self.path / HEADER_FILENAME) as file:
                file.write(json.dumps(header, indent=1).encode())

    def append_record(self, record: Record) -> None:
        if self._journal is not None:
            self._journal.append_record(record)
        self.records.journal.append(record)

    def save_archive(self, name: str, content: Record) -> None:
        if self.path is not None:
            write_archive(self.path / name, content)

    def load_archive(self, name: str) -> Record | None:
        if self.path is None or not self.stored_settings or not (self.path / name).exists():
            return None
        return read_archive(self.path / name)

    def close(self) -> None:
        if self._journal is not None:
            self._journal.close()
        if self._lock is not None:
            self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check_unchanged(path: Path, stored: Record, given: Record) -> None:
    if changes := _list_differences(stored, given, ""):
        raise EvofitError(
            f"{path} holds a different run: {'; '.join(changes[:3])}. "
            "Repeat the original call to resume it, or choose another directory."
        )


def _list_differences(old: Any, new: Any, name: str) -> list[str]:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if old == new:
            return []
        if all(isinstance(x, str) and _HASH_PATTERN.fullmatch(x) for x in (old, new)):
            return [f"{name} was changed"]
        return [f"{name} was {_abbreviate_value(old)} and is now {_abbreviate_value(new)}"]
    changes = [
        change
        for key in old | new
        for change in _list_differences(old.get(key), new.get(key), f"{name} {key}".strip())
    ]
    # The order of a space's parameters is the order of its genes.
    is_reordered = name == "space" and list(old) != list(new)
    return changes or ([f"the order of the {name} has changed"] if is_reordered else [])


def _abbreviate_value(value: Any) -> str:
    return text if len(text := repr(value)) <= 80 else f"{text[:77]}..."
