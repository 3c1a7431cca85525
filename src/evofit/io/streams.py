"""Open a file as bytes or text. Compression and archives are recognized by their content."""

import io
import re
import tarfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from itertools import filterfalse, islice
from pathlib import Path, PurePosixPath
from typing import IO

from evofit.utils.errors import EvofitError

# By file suffix: the standard library's module, and the signature of its streams.
COMPRESSIONS = {
    ".gz": ("gzip", rb"\x1f\x8b"),
    ".bz2": ("bz2", rb"BZh[1-9]1AY&SY"),
    ".xz": ("lzma", rb"\xfd7zXZ\x00"),
    ".zst": ("compression.zstd", rb"\x28\xb5\x2f\xfd"),
}
ZIP_SIGNATURE = b"PK\x03\x04"
_WORKBOOK_MEMBERS = {"[content_types].xml", "xl/workbook.xml", "mimetype"}
_MAX_NESTING_DEPTH = 3
# With more candidates, Western symbols such as £ and ° are taken for other alphabets' letters.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_ENCODINGS += ["cp1252", "cp932", "cp949", "gb18030"]
_SAMPLE_BYTES, _SAMPLE_LINES = 1 << 20, 2000


def peek_bytes(stream: IO[bytes]) -> bytes:
    """Return the first 512 bytes of `stream`, and rewind it."""
    start = stream.read(512)
    stream.seek(0)
    return start


@contextmanager
def open_binary(path: Path) -> Iterator[IO[bytes]]:
    """Yield a seekable stream of the file's content, decompressed and unpacked."""
    with ExitStack() as stack:
        stream: IO[bytes] = stack.enter_context(path.open("rb"))
        for _ in range(_MAX_NESTING_DEPTH):
            if (content := _open_content(stream, path, stack)) is None:
                break
            stream = stack.enter_context(content)
        stream.seek(0)
        yield stream


def _open_content(stream: IO[bytes], path: Path, stack: ExitStack) -> IO[bytes] | None:
    """Remove one layer of compression or archiving, or return None if there is none."""
    start = peek_bytes(stream)
    for module, signature in COMPRESSIONS.values():
        if re.match(signature, start):
            content: IO[bytes] = import_module(module).open(stream)
            return content
    if start[257:263] in (b"ustar\0", b"ustar ") and b"\0" in start[:257]:
        tar = stack.enter_context(tarfile.TarFile(fileobj=stream))
        return tar.extractfile(_select_member([m.name for m in tar if m.isfile()], path))
    if not start.startswith(ZIP_SIGNATURE):
        return None
    archive = stack.enter_context(zipfile.ZipFile(stream))
    names = [member.filename for member in archive.infolist() if not member.is_dir()]
    if _WORKBOOK_MEMBERS.intersection(map(str.lower, names)):
        return None
    try:
        return archive.open(_select_member(names, path))
    except RuntimeError as error:  # a password, or an unsupported compression method
        raise EvofitError(f"Cannot read {path}: {error}. Extract the table first.") from error


def _select_member(names: list[str], path: Path) -> str:
    """Return an archive's only file, ignoring hidden ones such as the `._` files of macOS."""
    names = [name for name in names if not PurePosixPath(name).name.startswith(".")]
    if len(names) != 1:
        raise EvofitError(
            f"The archive {path} must hold one file; got {len(names)}: {names!r:.100}. "
            "Extract the table first."
        )
    return names[0]


def detect_encoding(path: Path) -> str:
    with open_binary(path) as stream:
        sample = _sample_non_ascii(stream)
    if not sample:
        return "utf-8"
    import chardet

    result = chardet.detect(sample, include_encodings=_ENCODINGS, compat_names=False)
    return result["encoding"] or "utf-8"


def _sample_non_ascii(stream: IO[bytes]) -> bytes:
    """Return the first distinct non-ASCII cells. Digits and repeats would mislead the detector."""
    block = stream.read(_SAMPLE_BYTES)
    if b"\0" in block[:200]:  # UTF-16 and UTF-32 cannot be split at single bytes
        return block
    while block and block.isascii():
        block = stream.read(_SAMPLE_BYTES)
    lines = filterfalse(bytes.isascii, (block + stream.readline(64 * _SAMPLE_BYTES)).splitlines())
    cells = dict.fromkeys(re.split(rb"[,;\t]", b",".join(islice(lines, _SAMPLE_LINES))))
    return b"".join(cell + b" " for cell in cells if not cell.isascii())


class TextFile:
    """A text file that can be read repeatedly.

    Args:
        path: its name in messages.
        stored_path: where its bytes are; a copy if `path` is a pipe.
        encoding: detected if None.
        skip_rows: the number of leading lines that `open` consumes.
    """

    def __init__(self, path: Path, stored_path: Path, encoding: str | None, skip_rows: int) -> None:
        self.path, self._stored_path, self.first_line = path, stored_path, skip_rows + 1
        self._encoding = encoding or detect_encoding(stored_path)
        self.notes = []
        if not encoding and not self._encoding.startswith("utf"):
            self.notes.append(
                f"{path.name} is not Unicode, and was read as {self._encoding}. "
                "If its letters look wrong, pass --encoding."
            )

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        """Yield the text from `first_line`, with no byte order mark and unchanged line endings."""
        try:
            with (
                open_binary(self._stored_path) as stream,
                io.TextIOWrapper(stream, self._encoding, newline="") as text,
            ):
                if text.read(1) != "\ufeff":
                    text.seek(0)
                for _ in range(1, self.first_line):
                    if not text.readline():
                        break
                yield text
        except UnicodeError as error:
            context = ""
            if isinstance(error, UnicodeDecodeError):
                context = f", near {error.object[max(error.start - 12, 0) : error.end + 4]!r}"
            raise EvofitError(
                f"{self.path} is not a text table in {self._encoding}{context}. Name its encoding "
                "with --encoding, or save it as UTF-8 CSV, Parquet or xlsx."
            ) from None
