"""The files of a pretrained text model, in a directory or at one commit of a Hugging Face model."""

import json
import mmap
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from evofit.utils.errors import EvofitError, import_extra

_GRAPH_NAMES = ("onnx/model.onnx", "model.onnx")
# In a serialised graph, a tensor's external data entry: the key "location", then a length byte.
_EXTERNAL_DATA = re.compile(rb"\n\x08location\x12([\x01-\x7f])")


@dataclass(frozen=True)
class ModelFiles:
    """`model` is a directory or a hub name. A hub model with no `revision` is read at main."""

    model: str
    revision: str | None = None

    @property
    def is_local(self) -> bool:
        return self.revision is None and Path(self.model).is_dir()

    def find_file(self, name: str) -> Path | None:
        """Return the file's local path, after downloading it if needed; None if there is none."""
        if self.is_local:
            return path if (path := Path(self.model, name)).is_file() else None
        hub = import_extra("huggingface_hub", "text")
        errors = import_extra("huggingface_hub.errors", "text")
        try:
            return Path(hub.hf_hub_download(self.model, name, revision=self.revision))
        except Exception as error:
            # Offline, a file that is not in the cache may or may not exist.
            is_uncached = isinstance(error, errors.LocalEntryNotFoundError)
            if isinstance(error, errors.EntryNotFoundError) and not (
                is_uncached and name == "tokenizer.json"
            ):
                return None
            version = f" at commit {self.revision}" if self.revision else ""
            raise EvofitError(
                f"text_model must be a directory or a Hugging Face model; cannot get {name} of "
                f"{self.model!r}{version}: {str(error).strip().splitlines()[0]}"
            ) from error

    def find_network(self) -> tuple[Path, Path]:
        """Return the paths of the tokenizer and the graph, with its external weights beside it."""
        names = list(_GRAPH_NAMES)
        if self.is_local:
            names = [str(p.relative_to(self.model)) for p in Path(self.model).glob("**/model.onnx")]
            names.sort(key=Path)
        name = next((name for name in names if self.find_file(name)), "model.onnx")
        tokenizer, graph = self.find_file("tokenizer.json"), self.find_file(name)
        missing = ["tokenizer.json"] * (not tokenizer) + [name] * (not graph)
        for location in _list_external_data(graph) if graph else ():
            missing += [location] * (not self.find_file((Path(name).parent / location).as_posix()))
        if missing or not tokenizer or not graph:
            raise EvofitError(f"text_model {self.model!r} lacks {' and '.join(missing)}.")
        return tokenizer, graph

    def read_json(self, name: str) -> Any:
        """Return the content of an optional file; an empty dict if there is none."""
        try:
            return json.loads(path.read_bytes()) if (path := self.find_file(name)) else {}
        except json.JSONDecodeError as error:
            raise EvofitError(
                f"{name} of text_model {self.model!r} is not JSON: {error}."
            ) from None

    def read_pooling_mode(self) -> str:
        """Return the mode in the sentence-transformers configuration, such as "cls" or "mean"."""
        paths = [x["path"] for x in self.read_json("modules.json") if x["type"].endswith("Pooling")]
        config = self.read_json(f"{[*paths, '1_Pooling'][0]}/config.json")
        if not config and (base_model := self._find_base_model()):
            try:  # a conversion to ONNX often lacks this file, which the original has
                config = ModelFiles(base_model).read_json("1_Pooling/config.json")
            except EvofitError:
                config = {}
        modes = [key for key, value in config.items() if key.startswith("pooling_mode_") and value]
        mode = config.get("pooling_mode") or [*modes, "mean"][0]
        return (
            str(mode if isinstance(mode, str) else mode[0])
            .removeprefix("pooling_mode_")
            .split("_")[0]
        )

    def _find_base_model(self) -> str | None:
        """Return the `base_model` in a hub model's card. A directory never leads to a download."""
        card = None if self.is_local else self.find_file("README.md")
        match = card and re.search(
            r"(?m)^base_model:[\s\"'-]*([\w.-]+/[\w.-]+)", card.read_text("utf-8", "replace")
        )
        return match[1] if match else None


@cache
def pin_hub_model(model: str) -> ModelFiles:
    """Return the files at the commit that main points to, which is looked up once per process."""
    tokenizer = ModelFiles(model).find_file("tokenizer.json")  # at snapshots/COMMIT/tokenizer.json
    return ModelFiles(model, tokenizer.parent.name if tokenizer else None)


def _list_external_data(graph: Path) -> list[str]:
    """Return the files that hold a graph's weights, without needing the `onnx` package."""
    if not graph.stat().st_size:
        return []
    with graph.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        names = {data[x.end() : x.end() + x[1][0]] for x in _EXTERNAL_DATA.finditer(data)}
    return sorted(name.decode(errors="replace") for name in names)
