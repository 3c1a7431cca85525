"""What makes a study's scores comparable: the program's files, and the scores' units.

The trials share this state through `program.json` in the study directory, under a lock.
"""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock

from evofit.storage.files import parse_json, write_atomically
from evofit.utils.errors import EvofitError

MANIFEST_FILENAME = "program.json"

_SOURCE_SUFFIXES = frozenset(
    [
        ".py",
        ".pyx",
        ".ipynb",
        ".sh",
        ".bash",
        ".zsh",
        ".ps1",
        ".bat",
        ".cmd",
        ".r",
        ".jl",
        ".m",
        ".js",
        ".mjs",
        ".cjs",
        ".ts",
        ".rb",
        ".pl",
        ".pm",
        ".php",
        ".lua",
        ".c",
        ".h",
        ".cc",
        ".cpp",
        ".hpp",
        ".cu",
        ".f",
        ".f90",
        ".rs",
        ".go",
        ".java",
        ".jar",
        ".kt",
        ".scala",
        ".cs",
        ".swift",
        ".hs",
        ".sql",
        ".mk",
    ]
)
_CONFIG_SUFFIXES = frozenset([".yaml", ".yml", ".toml", ".ini", ".cfg", ".conf", ".env"])
_BUILD_FILES = ("Makefile", "makefile", "CMakeLists.txt", "Cargo.toml", "package.json", "go.mod")
_DEPENDENCY_DIRECTORIES = (
    "node_modules",
    "target",
    "build",
    "venv",
    "site-packages",
    "__pycache__",
)
_MAX_FILES = 2000
_MAX_SCANNED_BYTES = 2**20
_MAX_HASHED_BYTES = 2**28  # a larger file is identified by its size and modification time
_BUILD_COMMAND = re.compile(r"(?m)(?:^|[;&|(]|exec )\s*(?:c?make|cargo|go|npm|gradle|mvn)\b")
_WORD = re.compile(r"[\w./\\~+-]+")
_IMPORT = re.compile(
    r"(?m)^.*\b(?:import|from|require|include|use|using|mod|source)\b(?:.*\([^)]*)?.*"
)


def find_program_files(
    words: Sequence[str], template: str, excluded: Iterable[Path]
) -> dict[str, bool]:
    """Return the files that the command's `words` or `template` lead to, and whether each is named.

    References are followed through source files: imports, and file names in their text. If the
    command names no source, or runs a build tool, all sources under the current directory count.
    """
    cwd, skipped = Path.cwd(), [path.resolve() for path in excluded]
    files: dict[Path, bool] = {}

    def add_files(paths: Iterable[Path], is_named: bool) -> list[Path]:
        found = dict.fromkeys(path.resolve() for path in paths if _is_regular_file(path))
        new = [p for p in found if p not in files and not any(map(p.is_relative_to, skipped))]
        files.update(dict.fromkeys(new := new[: _MAX_FILES - len(files)], is_named))
        return new

    arguments = [*words[1:], *(word.partition("=")[2] for word in words[1:])]
    modules = re.findall(r"(?:^| )-m ([\w.]+)", " ".join(words))
    executable = Path(shutil.which(words[0]) or words[0])
    queue = add_files([executable] if not executable.is_absolute() else [], True)
    queue += add_files(map(Path, arguments), True)
    queue += add_files(map(Path, _WORD.findall(" ".join(words[1:]))), False)  # as in sh -c "..."
    queue += add_files((path for x in modules for path in _list_module_paths(cwd, x, ".py")), True)
    queue += add_files((Path(x) for x in _WORD.findall(template) if "." in x), False)
    if is_indirect := not any(map(_is_source, queue)):
        queue += add_files([executable], True)
    for path in queue:
        roots, text = (cwd, path.parent), _read_source(path)
        is_indirect |= path.suffix in ("", ".sh") and bool(_BUILD_COMMAND.search(text))
        existing = filter(_is_regular_file, _find_references(text, path.suffix, roots))
        queue += add_files(
            [p for p in existing if any(map(p.resolve().is_relative_to, roots))], False
        )
    if is_indirect:
        add_files(islice(_walk_sources(cwd, skipped), _MAX_FILES), False)
    return {str(p.relative_to(cwd) if p.is_relative_to(cwd) else p): x for p, x in files.items()}


def _is_regular_file(path: Path) -> bool:
    """Return False also for a word that is not a valid path."""
    with suppress(OSError, ValueError):
        return path.is_file() and os.access(path, os.R_OK)
    return False


def _is_source(path: Path) -> bool:
    is_executable = not path.suffix and os.access(path, os.X_OK)
    return path.suffix.lower() in _SOURCE_SUFFIXES or path.name in _BUILD_FILES or is_executable


def _walk_sources(root: Path, skipped: list[Path]) -> Iterator[Path]:
    for directory, subdirectories, names in islice(root.walk(), _MAX_FILES):
        subdirectories[:] = [
            name
            for name in sorted(subdirectories)
            if name[0] != "."
            and name not in _DEPENDENCY_DIRECTORIES
            and directory / name not in skipped
        ]
        yield from filter(_is_source, (directory / name for name in sorted(names)))


def _read_source(path: Path) -> str:
    """Return the text of a source file; "" for a large, binary or other file."""
    is_scanned = _is_source(path) and path.stat().st_size <= _MAX_SCANNED_BYTES
    data = path.read_bytes() if is_scanned else b""
    return "" if b"\0" in data else data.decode(errors="replace")


def _find_references(text: str, source_suffix: str, roots: Iterable[Path]) -> Iterator[Path]:
    """Yield the paths that a source file's text may refer to. Most do not exist."""
    names = {word for word in _WORD.findall(text) if "." in word or "/" in word}
    names |= {name.lstrip("/") for name in names}  # as in "$directory/train.py"
    modules = set(re.findall(r"-m ([\w.]+)", text))
    for statement in _IMPORT.findall(text):
        words = _WORD.findall(statement)
        modules.update(words, (f"{words[1]}.{word}" for word in words[3:]))  # from a import b
    for root in set(roots):
        yield from (root / name for name in sorted(names))
        for module in sorted(modules):
            for suffix in {source_suffix, ".py"}:
                yield from _list_module_paths(root, module, suffix)


def _list_module_paths(root: Path, module: str, suffix: str) -> list[Path]:
    if "/" in module:
        return [root / f"{module}{suffix}"]
    level = len(module) - len(module.lstrip("."))  # of a relative import
    path = root.joinpath(*[".."] * (level - 1), *module.split("."))
    return [Path(f"{path}{suffix}"), path / "__init__.py", path / "__main__.py"]


def _read_signature(path: Path, known: dict[str, Any] | None = None) -> dict[str, Any] | None:
    """Return the file's size, time and hash, or None. `known` saves hashing an unchanged file."""
    try:
        status = path.stat()
        stat = [status.st_size, status.st_mtime_ns, status.st_ctime_ns]
        if known and known["stat"] == stat:
            return known
        if status.st_size > _MAX_HASHED_BYTES:
            return {"stat": stat, "hash": str(stat[:2])}
        with path.open("rb") as file:
            return {"stat": stat, "hash": hashlib.file_digest(file, "sha256").hexdigest()}
    except OSError:
        return None


def _has_changed(path: Path, known: dict[str, Any]) -> bool:
    return bool((_read_signature(path, known) or {}).get("hash") != known["hash"])


class ProgramManifest:
    """One invocation's view of the manifest. Nothing is written until its first trial begins.

    Args:
        files: from `find_program_files`.
        has_scores: whether the study has scores, whose files and units then carry over.
    """

    def __init__(self, study_directory: Path, files: dict[str, bool], has_scores: bool) -> None:
        self._path, self._cwd = study_directory.resolve() / MANIFEST_FILENAME, Path.cwd()
        self._named = {name for name, is_named in files.items() if is_named}
        stored = self._read_state() if has_scores else {}
        known, outputs = stored.get("files", {}), stored.get("outputs", [])
        self.edited_files = [name for name in known if _has_changed(Path(name), known[name])]
        names = [name for name in known | files if name not in outputs]
        signatures = {name: _read_signature(Path(name), known.get(name)) for name in names}
        self._initial_state = {
            "invocation": uuid.uuid4().hex,
            "files": {name: signature for name, signature in signatures.items() if signature},
            "outputs": outputs,
            "units": stored.get("units"),
            "has_run": False,
        }
        self._units: list[str] | None = None

    def _read_state(self) -> dict[str, Any]:
        try:
            return dict(parse_json(self._path.read_bytes())) if self._path.exists() else {}
        except (TypeError, ValueError) as error:
            raise EvofitError(f"{self._path} is damaged. Delete it to continue.") from error

    @contextmanager
    def _update_state(self) -> Iterator[dict[str, Any]]:
        with FileLock(self._path.with_name(f".{MANIFEST_FILENAME}.lock")):
            before = json.dumps(state := self._read_state(), indent=1)
            if state.get("invocation") != self._initial_state["invocation"]:
                state = json.loads(json.dumps(self._initial_state))
            yield state
            if (after := json.dumps(state, indent=1)) != before:
                with write_atomically(self._path) as file:
                    file.write(after.encode())

    def get_units(self, printed_units: Sequence[str]) -> list[str]:
        """Return the study's unit for each score. The first trial to print a score sets them."""
        if self._units is None:
            with self._update_state() as state:
                self._units = state["units"] = state["units"] or list(printed_units)
        return self._units

    def untrack_outputs(self) -> None:
        """Do what `find_edits` does after a trial, for trials that were killed before their end."""
        if self._read_state().get("invocation") == self._initial_state["invocation"]:
            self.find_edits()

    def begin_trial(self) -> None:
        with self._update_state():
            pass

    def find_edits(self) -> list[str]:
        """Return the source and configuration files that have changed. Call this after a trial.

        Any other changed file is an output, and is no longer tracked. So is a file that the first
        trial writes, such as a generated header, unless it is a source that the command names.
        """
        with self._update_state() as state:
            edited = []
            for name, known in list(state["files"].items()):
                path = self._cwd / name
                if (current := _read_signature(path, known)) == known:
                    continue
                if state["has_run"]:
                    is_input = _is_source(path) or path.suffix.lower() in _CONFIG_SUFFIXES
                else:
                    is_input = name in self._named and path.suffix.lower() in _SOURCE_SUFFIXES
                if (is_input or state["has_run"]) and current and current["hash"] == known["hash"]:
                    state["files"][name] = current
                elif is_input:
                    edited.append(name)
                else:
                    state["outputs"].append(name)
                    del state["files"][name]
            state["has_run"] = True
        return edited
