"""The compiled loop that counts n-grams. Stored models depend on its exact hashes."""

import numpy as np
from numpy import uint64

from evofit.utils.arrays import Array
from evofit.utils.jit import compile_kernel

_SPACE = 32
_FNV_PRIME, _GOLDEN_RATIO = uint64(0x100000001B3), uint64(0x9E3779B97F4A7C15)


@compile_kernel(inline=True)
def _compute_bucket(hashed: uint64, bucket_count: int) -> int:
    return int((hashed * _GOLDEN_RATIO >> uint64(33)) & uint64(bucket_count - 1))


@compile_kernel()
def count_ngrams(
    characters: Array, ends: Array, lengths: Array, columns: Array, column_count: int
) -> tuple[Array, Array, Array]:
    """Return the CSR (data, indices, indptr) of the counts of word 1- to 3-grams, and of character
    n-grams of each of `lengths` within a word.

    `characters` has the code points of all texts, each like " two words ", which stop at `ends`.
    `columns` has the column of each hash bucket, or -1; its length is a power of two.
    """
    indices = np.empty((len(lengths) + 2) * len(characters), np.int32)
    counts = np.empty(len(indices), np.float32)
    pointers = np.zeros(len(ends) + 1, np.int64)
    slots = np.zeros(column_count, np.int64)  # 1 + the index at which each column was last written
    hashes = np.empty(3 + len(lengths), np.uint64)
    start = size = 0
    for row in range(len(ends)):
        word = previous = second_previous = uint64(0)
        word_start = start
        for i in range(start + 1, ends[row]):
            count = 0
            for length in lengths:
                if i + 1 - length >= word_start:
                    hashed = uint64(length)
                    for j in range(i + 1 - length, i + 1):
                        hashed = (hashed ^ uint64(characters[j])) * _FNV_PRIME
                    hashes[count] = hashed
                    count += 1
            if characters[i] != _SPACE:
                word = (word ^ uint64(characters[i])) * _FNV_PRIME
            else:
                bigram = previous * _GOLDEN_RATIO + word * uint64(3)
                hashes[count], hashes[count + 1] = word, bigram
                hashes[count + 2] = second_previous * _FNV_PRIME + bigram * uint64(5)
                count += 1 + (previous != 0) + (second_previous != 0)
                word, previous, second_previous, word_start = uint64(0), word, previous, i
            for hashed in hashes[:count]:
                column = columns[_compute_bucket(hashed, len(columns))]
                if column < 0:
                    continue
                if slots[column] <= pointers[row]:
                    indices[size], counts[size] = column, 0
                    size += 1
                    slots[column] = size
                counts[slots[column] - 1] += 1
        start, pointers[row + 1] = ends[row], size
    return counts[:size].copy(), indices[:size].copy(), pointers
