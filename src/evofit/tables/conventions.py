"""The two conventions that can make a cell ambiguous: decimal separator and date order.

A cell such as 2,5 or 30/10/2024 has one interpretation, and is evidence of its column's
convention. A cell such as 1,250 or 01/02/2024 has two, and depends on that convention.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import pyarrow as pa
import pyarrow.compute as pc

from evofit.utils.errors import EvofitError

# Where a model has learned no convention, one cell must not decide how the others are parsed.
MIN_EVIDENCE_AT_PREDICT = 2
# A convention needs a lead of this many cells, or of this fraction of the ambiguous ones.
_SUFFICIENT_COUNT, _SUFFICIENT_FRACTION = 5, 0.1


def make_number_pattern(separator: str) -> str:
    """Return the regex of an unsigned number with this decimal separator, and any grouping."""
    point, group = (r"\.", "[, '’\xa0\u202f]") if separator == "." else (",", "[. '’\xa0\u202f]")
    grouped = rf"[1-9]\d{{0,2}}({group}\d{{3}})+|\d{{1,2}}({group}\d\d)+{group}\d{{3}}"
    return rf"((\d+|{grouped})({point}\d*)?|{point}\d+)([eE][-+]?\d+)?"


@dataclass(frozen=True)
class Convention[Choice]:
    """A choice between two notations. The patterns are RE2 regexes.

    Attributes:
        option_values: each choice as a value of the command-line `option`.
        relevant_pattern: matches the cells that the choice can affect.
        valid_patterns: per choice, matches the cells that are valid under it.
        neutral_pattern: matches cells that have the same value under both choices.
    """

    name: str
    option: str
    option_values: Mapping[Choice, str]
    remedy: str
    relevant_pattern: str
    valid_patterns: Mapping[Choice, str]
    neutral_pattern: str

    def collect_evidence(self, texts: list[str] | pa.Array) -> Evidence[Choice]:
        cells = pa.array(texts, pa.string()) if isinstance(texts, list) else texts
        cells = cells.filter(pc.match_substring_regex(cells, self.relevant_pattern))
        evidence = Evidence(self)
        if not len(cells):
            return evidence
        first, second = self.valid_patterns
        is_valid = {c: pc.match_substring_regex(cells, p) for c, p in self.valid_patterns.items()}
        both = cells.filter(pc.and_(*is_valid.values()))
        groups = {
            first: cells.filter(pc.and_not(is_valid[first], is_valid[second])),
            second: cells.filter(pc.and_not(is_valid[second], is_valid[first])),
            None: both.filter(pc.invert(pc.match_substring_regex(both, self.neutral_pattern))),
        }
        for choice, group in groups.items():
            if len(group):
                evidence.counts[choice], evidence.examples[choice] = len(group), group[0].as_py()
        return evidence

    def get_other_choice(self, choice: Choice) -> Choice:
        return next(other for other in self.option_values if other != choice)

    def format_options(self) -> str:
        return " or ".join(f"{self.option} {value}" for value in self.option_values.values())


@dataclass
class Evidence[Choice]:
    """The cells that are valid under one choice only, by choice; under None, the ambiguous ones."""

    convention: Convention[Choice]
    counts: Counter[Choice | None] = field(default_factory=Counter)
    examples: dict[Choice | None, str] = field(default_factory=dict)

    def __add__(self, other: Evidence[Choice]) -> Evidence[Choice]:
        return Evidence(self.convention, self.counts + other.counts, other.examples | self.examples)

    def infer_choice(self, min_count: int = 1) -> Choice | None:
        """Return the choice that leads by enough cells, and by at least `min_count`, or None."""
        other, best = sorted(self.convention.option_values, key=self.counts.__getitem__)
        required = min(_SUFFICIENT_COUNT, _SUFFICIENT_FRACTION * self.counts[None])
        return best if self.counts[best] - self.counts[other] >= max(min_count, required) else None

    def check_choice(self, choice: Choice | None, name: str, *, is_explicit: bool = False) -> None:
        """Raise if column `name` has ambiguous cells, and `choice` is None or is outvoted.

        The ambiguous cells count in favour of a choice that the user made.
        """
        if not self.counts[None]:
            return
        if choice is None:
            convention = self.convention
            examples = [f"{x!r:.40}" for key, x in self.examples.items() if key is not None]
            weak = f", and too few cells such as {examples[0]} decide it" if examples else ""
            raise EvofitError(
                f"Column {name!r} is ambiguous: the value of {self.examples[None]!r:.40} depends "
                f"on the {convention.name}{weak}. {convention.remedy}, or pass "
                f"{convention.format_options()}."
            )
        support = self.counts[choice] + is_explicit * self.counts[None]
        if self.counts[self.convention.get_other_choice(choice)] > support:
            raise self.make_contradiction_error(choice, name, self.examples[None])

    def make_contradiction_error(self, choice: Choice, name: str, ambiguous: str) -> EvofitError:
        convention = self.convention
        return EvofitError(
            f"Column {name!r} has {self.examples[convention.get_other_choice(choice)]!r:.40}, "
            f"which contradicts the expected {convention.name} "
            f"({convention.option_values[choice]}), so cells such as {ambiguous!r:.40} are "
            f"ambiguous. Correct that cell, or pass {convention.format_options()}."
        )


DECIMAL_SEPARATOR = Convention(
    "decimal separator",
    "--decimal",
    {".": "'.'", ",": "','"},
    "Convert it to numbers",
    relevant_pattern=r"\d[.,]\d",
    valid_patterns={s: rf"^\D*{make_number_pattern(s)}\D*$" for s in ".,"},
    neutral_pattern=r"^\D*0",
)


def _make_date_pattern(first: str, second: str) -> str:
    """Return the regex of a year-last date, delimited or of eight digits, from two-digit fields."""
    delimited = "".join(f"({pattern.replace('0[', '0?[')})[-/.] ?" for pattern in (first, second))
    return rf"^\s*({delimited}\d\d|({first})({second})(19|20)\d\d\s*$)"


_MONTH, _DAY = "0[1-9]|1[0-2]", "0[1-9]|1[0-9]|2[0-9]|3[01]"
_MONTH_NUMBERS = [f"{month // 10}[{month % 10}]" for month in range(1, 13)]
DATE_ORDER = Convention(  # the choice is `day_first`
    "order of day and month",
    "--dates",
    {True: "dmy", False: "mdy"},
    "Write dates as YYYY-MM-DD",
    relevant_pattern=_make_date_pattern(_DAY, _DAY),
    valid_patterns={
        True: _make_date_pattern(_DAY, _MONTH),
        False: _make_date_pattern(_MONTH, _DAY),
    },
    neutral_pattern="|".join(_make_date_pattern(month, month) for month in _MONTH_NUMBERS),
)
