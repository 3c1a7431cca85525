"""Sentence embeddings from a pretrained ONNX model."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Self

import numpy as np

from evofit.features.text.model_files import ModelFiles, pin_hub_model
from evofit.onnx_export.runtime import open_session
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError, check_name, import_extra
from evofit.utils.serialization import stored_as

_PROBE = "The quick brown fox jumps over the lazy dog."
_MAX_TOKENS, _BATCH_SIZE = 128, 16
_TIMED_TEXT_COUNT = 48
_POOLED_OUTPUT = "sentence_embedding"  # the graph's own pooling, with any dense layers
_TOKEN_OUTPUTS = ("token_embeddings", "last_hidden_state")
# From (texts, tokens, width) vectors and a (texts, tokens, 1) mask. Results are normalised later.
_POOLING: dict[str, Callable[[Array, Array], Array]] = {
    "mean": lambda vectors, mask: (vectors * mask).sum(axis=1),
    "weightedmean": lambda vectors, mask: (vectors * mask * mask.cumsum(axis=1)).sum(axis=1),
    "max": lambda vectors, mask: np.where(mask, vectors, -np.inf).max(axis=1),
    "cls": lambda vectors, mask: vectors[:, 0],
    "lasttoken": lambda vectors, mask: vectors[np.arange(len(mask)), mask.sum(axis=(1, 2)) - 1],
}
_INPUT_DTYPES = {"int64": np.int64, "int32": np.int32, "bool": bool, "float16": np.float16}
# These architectures number positions from one after the padding token's id, which is 1.
_OFFSET_POSITION_MODELS = ("roberta", "xlm-roberta", "camembert", "mpnet")


@dataclass
class SentenceEmbedder:
    """A text model at a fixed version, and how its embeddings are taken.

    Attributes:
        model, revision: an absolute directory, or a hub name and a commit.
        probe: a fixed sentence's vector, which detects other weights under the same name.
        output: the graph's output to read; None for its first.
        pooling: a key of `_POOLING`, for an output with a vector per token.
        prompt: the model's default prefix for each text.
    """

    model: str = field(metadata=stored_as("model"))
    probe: Array = field(metadata=stored_as("probe"))
    revision: str | None = field(default=None, metadata=stored_as("revision"))
    output: str | None = field(default=None, metadata=stored_as("output"))
    pooling: str = field(default="mean", metadata=stored_as("pooling"))
    prompt: str = field(default="", metadata=stored_as("prompt"))

    @classmethod
    def from_model(cls, model: str) -> Self:
        files = (
            ModelFiles(str(Path(model).resolve())) if Path(model).is_dir() else pin_hub_model(model)
        )
        output, pooling, prompt = (_read_settings if files.is_local else _read_hub_settings)(files)
        probe = _load_network(files, 1).embed_texts([prompt + _PROBE], output, pooling)[0]
        return cls(files.model, probe, files.revision, output, pooling, prompt)

    @property
    def feature_count(self) -> int:
        return len(self.probe)

    def estimate_seconds(self, texts: Sequence[str], thread_count: int) -> float:
        sample = texts[:: 1 + len(texts) // _TIMED_TEXT_COUNT]
        network, start_time = self._get_network(thread_count), time.monotonic()
        network.embed_texts(sample, self.output, self.pooling)
        return (time.monotonic() - start_time) * len(texts) / len(sample)

    def transform(self, texts: Sequence[str], thread_count: int = 1) -> Array:
        """An empty text is the zero vector, and needs no model."""
        vectors = np.zeros((len(texts), self.feature_count), np.float32)
        if non_empty := [i for i, text in enumerate(texts) if text.strip()]:
            prompted = [self.prompt + texts[i] for i in non_empty]
            network = self._get_network(thread_count)
            vectors[non_empty] = network.embed_texts(prompted, self.output, self.pooling)
        return vectors

    def _get_network(self, thread_count: int) -> _Network:
        network = _load_network(ModelFiles(self.model, self.revision), thread_count)
        has_output = self.output is None or self.output in network.output_names
        probe = (
            _embed_probe(network, self.output, self.pooling, self.prompt) if has_output else None
        )
        if probe is None or probe.shape != self.probe.shape or probe @ self.probe < 0.999:
            raise EvofitError(
                f"text_model {self.model!r} differs from the one that this model was fitted "
                "with. Restore that version, or fit again."
            )
        return network


class _Network:
    def __init__(self, files: ModelFiles, thread_count: int) -> None:
        tokenizer_path, graph_path = files.find_network()
        tokenizers = import_extra("tokenizers", "text")
        try:
            self._session = open_session(str(graph_path), thread_count, "text")
            editable = tokenizers.Tokenizer.from_file(str(tokenizer_path))
        except ImportError:
            raise
        except Exception as error:  # both libraries raise plain subclasses of Exception
            raise EvofitError(f"Cannot load text_model {files.model!r}: {error}") from error
        editable.truncation, editable.padding = tokenizers.Truncation(max_length=_MAX_TOKENS), None
        self._tokenizer = editable.compile()
        self.output_names = [output.name for output in self._session.get_outputs()]
        self._inputs = self._session.get_inputs()
        self._first_position = 0
        if any(each.name == "position_ids" for each in self._inputs):
            model_type = files.read_json("config.json").get("model_type")
            self._first_position = 2 * (model_type in _OFFSET_POSITION_MODELS)

    def embed_texts(self, texts: Sequence[str], output: str | None, pooling: str) -> Array:
        """Return (texts, width) unit vectors."""
        # Batches of similar length minimize padding.
        order = np.argsort(list(map(len, texts)), kind="stable")
        vectors = []
        for start in range(0, len(order), _BATCH_SIZE):
            ids, mask = self._tokenize_texts([texts[i] for i in order[start : start + _BATCH_SIZE]])
            (batch,) = self._session.run(
                [output or self.output_names[0]], self._make_feeds(ids, mask)
            )
            batch = _POOLING[pooling](batch, mask[..., None]) if batch.ndim == 3 else batch
            norms = np.linalg.norm(batch, axis=1, keepdims=True)
            vectors.append(np.asarray(batch / np.where(norms, norms, 1), np.float32))
        return np.asarray(np.vstack(vectors)[order.argsort()])

    def _tokenize_texts(self, texts: list[str]) -> tuple[Array, Array]:
        """Return (texts, tokens) ids and their mask, padded on the right."""
        tokens = [self._tokenizer.encode(text[: 20 * _MAX_TOKENS]).ids for text in texts]
        lengths = np.array(list(map(len, tokens)))
        mask = (np.arange(max(lengths.max(), 1)) < lengths[:, None]).astype(np.int64)
        ids = np.zeros_like(mask)
        ids[mask == 1] = np.concatenate(tokens)
        return ids, mask

    def _make_feeds(self, ids: Array, mask: Array) -> dict[str, Array]:
        positions = np.tile(self._first_position + np.arange(ids.shape[1]), (len(ids), 1))
        arrays = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        arrays["token_type_ids"] = np.zeros_like(ids)
        feeds = {}
        for each in self._inputs:
            if each.name.startswith("past_key_values"):  # a decoder's cache, with no tokens yet
                sizes = [size if isinstance(size, int) else 0 for size in each.shape[1:]]
                arrays[each.name] = np.zeros((len(ids), *sizes))
            check_name("input of text_model", each.name, arrays)
            dtype = _INPUT_DTYPES.get(each.type.removeprefix("tensor(")[:-1], np.float32)
            feeds[each.name] = arrays[each.name].astype(dtype, copy=False)
        return feeds


def _read_settings(files: ModelFiles) -> tuple[str | None, str, str]:
    """Return the output, the pooling mode and the prompt that the model's own files specify."""
    names = _load_network(files, 1).output_names
    output = next((x for x in (_POOLED_OUTPUT, *_TOKEN_OUTPUTS) if x in names), None)
    pooling = "mean" if output == _POOLED_OUTPUT else files.read_pooling_mode()
    check_name("pooling mode of text_model", pooling, _POOLING)
    config = files.read_json("config_sentence_transformers.json")
    prompt = (config.get("prompts") or {}).get(config.get("default_prompt_name")) or ""
    return output, pooling, prompt


_load_network = lru_cache(maxsize=2)(_Network)
_read_hub_settings = lru_cache(_read_settings)  # a commit never changes, and each file is a request


@lru_cache(maxsize=2)
def _embed_probe(network: _Network, output: str | None, pooling: str, prompt: str) -> Array:
    return np.asarray(network.embed_texts([prompt + _PROBE], output, pooling)[0])
