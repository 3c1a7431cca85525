"""TF-IDF of hashed word and character n-grams. Character n-grams make it robust to typos."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Self

import numpy as np

from evofit.utils.arrays import Array
from evofit.utils.serialization import check_arrays, check_integrity, serialize_fields, stored_as

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # scripts in which each character counts as a word
_WORD = re.compile(rf"[^\W_{_UNSPACED}]+|[{_UNSPACED}!?\U0001f300-\U0001faff]")
_MAX_TEXT_LENGTH, _BATCH_SIZE = 4000, 2000
_MAX_TRIGRAM_MEAN_LENGTH = 80  # in longer texts, character trigrams only add cost
_MAX_CHARACTER_NGRAM_CORPUS = 8_000_000  # characters
_MIN_BITS, _MAX_BITS, _MAX_NGRAMS = 16, 22, 200_000


@dataclass
class NgramVectorizer:
    """N-grams hash to 2 ** `bits` buckets. The features are the `buckets` of two or more texts."""

    lengths: Array = field(metadata=stored_as("lengths"))
    bits: int = field(metadata=stored_as("bits"))
    buckets: Array = field(metadata=stored_as("kept"))
    idf: Array = field(metadata=stored_as("rarity"))

    def __post_init__(self) -> None:
        check_arrays(
            serialize_fields(self), lengths="integer k", kept="integer n", rarity="floating n"
        )
        is_valid = len(self.lengths) <= 2 and set(self.lengths.tolist()) <= {3, 4}
        check_integrity(is_valid and 0 < self.bits <= _MAX_BITS, "its n-gram settings are invalid")

    @classmethod
    def fit(cls, texts: Sequence[str]) -> tuple[Self, csr_array]:
        """Return the vectorizer, and its matrix for the distinct `texts`."""
        size = sum(min(len(text), _MAX_TEXT_LENGTH) for text in texts)
        candidates = [3, 4] if size < _MAX_TRIGRAM_MEAN_LENGTH * len(texts) else [4]
        lengths = np.array(candidates if size < _MAX_CHARACTER_NGRAM_CORPUS else [], np.int64)
        bits = int(np.clip((8 * size).bit_length(), _MIN_BITS, _MAX_BITS))
        counts = _count_texts(texts, lengths, np.arange(2**bits, dtype=np.int32), 2**bits)
        frequency = np.bincount(counts.indices, minlength=2**bits)
        buckets = np.flatnonzero(frequency > 1)
        buckets = np.sort(buckets[(-frequency[buckets]).argsort(kind="stable")[:_MAX_NGRAMS]])
        idf = 1 + np.log((1 + len(texts)) / (1 + frequency[buckets]))
        vectorizer = cls(lengths, bits, buckets.astype(np.int32), idf.astype(np.float32))
        return vectorizer, vectorizer._apply_tfidf(counts[:, buckets])

    @property
    def feature_count(self) -> int:
        return len(self.buckets)

    @cached_property
    def _columns(self) -> Array:
        columns = np.full(2**self.bits, -1, np.int32)
        columns[self.buckets] = np.arange(self.feature_count)
        return columns

    def transform(self, texts: Sequence[str]) -> csr_array:
        return self._apply_tfidf(
            _count_texts(texts, self.lengths, self._columns, len(self.buckets))
        )

    def _apply_tfidf(self, counts: csr_array) -> csr_array:
        """Each row gets an L2 norm near 1, or less if it has few known n-grams."""
        counts.data = (1 + np.log(counts.data)) * self.idf[counts.indices]
        sizes = np.diff(counts.indptr)
        rows = np.repeat(np.arange(len(sizes)), sizes)
        norms = np.sqrt(np.bincount(rows, counts.data**2, len(sizes)) + 10)
        counts.data /= norms.astype(np.float32)[rows]
        return counts


def _count_texts(texts: Sequence[str], lengths: Array, columns: Array, width: int) -> csr_array:
    from scipy import sparse

    from evofit.features.text._hashing import count_ngrams

    batches = []
    for start in range(0, len(texts), _BATCH_SIZE):
        normalized = list(map(_normalize_text, texts[start : start + _BATCH_SIZE]))
        characters = np.frombuffer("".join(normalized).encode("utf-32-le"), np.uint32)
        ends = np.cumsum(list(map(len, normalized)))
        counts, indices, pointers = count_ngrams(characters, ends, lengths, columns, width)
        arrays = counts, indices, pointers.astype(np.int32)
        batches.append(sparse.csr_array(arrays, shape=(len(normalized), width)))
    return batches[0] if len(batches) == 1 else sparse.vstack(batches, format="csr")


def _normalize_text(text: str) -> str:
    folded = unicodedata.normalize("NFKC", text[:_MAX_TEXT_LENGTH]).casefold()
    return " ".join(["", *_WORD.findall(folded), ""])
