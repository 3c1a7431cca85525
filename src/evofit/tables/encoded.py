"""The output of `TableEncoder`. Workers import this module, so it depends only on NumPy."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from evofit.utils.arrays import Array


class FeatureKind(StrEnum):
    NUMBER = "number"
    CATEGORY = "key"  # integer codes from 0: a category's level, or a weekday
    INSTANT = "instant"  # days since the date column's `origin`
    DAY_OF_YEAR = "day_of_year"
    DAY_OF_MONTH = "day_of_month"
    HOUR = "hour"
    WORD = "word"  # 1 if a text contains the word
    LENGTH = "length"  # the number of characters of a text
    GENERATED = "made"  # computed from other features
    UNUSED = "unused"  # hidden from the learners

    @property
    def is_calendar(self) -> bool:
        return self in (FeatureKind.DAY_OF_YEAR, FeatureKind.DAY_OF_MONTH, FeatureKind.HOUR)


class FeatureSpec(NamedTuple):
    """One column of `EncodedTable.values`."""

    name: str  # for display, such as "weekday of sold"
    column_index: int  # into `TableEncoder.columns`
    kind: FeatureKind
    level_count: int  # of a category, whose last code means unknown; 0 for other kinds


@dataclass
class EncodedTable:
    values: Array  # (rows, features), float64 in C order
    texts: Array  # (rows, text columns), of str

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Array | slice) -> EncodedTable:
        return EncodedTable(self.values[rows], self.texts[rows])
