"""Scores in a program's output. An unreadable score is an error, never an earlier number."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

from evofit.search.programs.units import KNOWN_UNITS, Quantity
from evofit.utils.errors import EvofitError

_DIGITS = r"\d+(?:_\d{3})*"
_SPACED_UNITS = "|".join(sorted(filter(None, KNOWN_UNITS), key=len, reverse=True))
# A number that is not part of a word, a version or a file name, and its unit: any letters that
# follow at once, or a known unit after a space. `hours` and `minutes` are those of 1h2m3.5s.
_NUMBER = re.compile(
    rf"""(?<![\w.]) (?:(?=\d+[hm]\d) (?:(?P<hours>\d+)h)? (?:(?P<minutes>\d+)m(?=\d))?)?
    (?P<number>(?i:[-+]? (?>
        (?:{_DIGITS}(?:\.\d+|\.(?=e[-+]?\d))?|\.\d+) (?:e[-+]?\d+|d[-+]\d+)?
        | (?:nan|inf(?:inity)?)(?!\w)
    )))
    (?: [ ]? (?P<unit> (?:(?<![ ])[^\W\d_]+[23²³]?|{_SPACED_UNITS}) (?:/\w+)? ) )? (?!\.?\w)""",
    re.VERBOSE,
)
# How programs print a missing value.
_NULL = r"(?:None|null|NULL|nil|undefined|(?i:n/a)|NA)\b"
_FAILURE = r"(?i:error|failed|diverged)\b"
# After the last number: a missing value, or one in a notation that `_NUMBER` does not read.
_UNREADABLE_VALUE = re.compile(
    rf"[=:]\W*(?:{_NULL}|{_FAILURE})|\b{_NULL}\W*$|=\s*$"
    rf"|[=:]\s*(?:0x[0-9a-fA-F]+|x?\d+\.\d\w*|(?:\d+\.|nan|inf)(?:{_SPACED_UNITS}))\s*$"
)
_LABEL = re.compile(r"[^\W\d][\w/@]*(?=\W*$)")
_ANSI_ESCAPE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CONTEXT = 60  # characters around a score that may belong to it or to its label
_CHUNK_SIZE = 2**20  # bytes read at a time, and the longest line that is kept whole


class ScoreMatch(NamedTuple):
    """`scores` is None if the line has no number where the score belongs."""

    scores: tuple[Quantity, ...] | None
    line: str
    prefixes: tuple[str, ...] = ()  # the text before each score, such as "loss="
    step: float | None = None
    extras: dict[str, Any] | None = None

    def is_retracted_by(self, line: str) -> bool:
        """Return whether `line` repeats a score's label with a value that is not finite."""
        labels = (
            re.search(r"[^\W\d][\w/@]*[^\w.]*?(?=[-+]?$)", x[-_CONTEXT:]) for x in self.prefixes
        )
        for text in (label[0].rstrip() for label in labels if label):
            value = rf"\W*(?:{_NULL}|{_FAILURE}|(?i:nan|inf)\b)" + r"|\D*$" * (text[-1] in "=:")
            if re.search(rf"(?<!\w){re.escape(text)}(?:{value})", line):
                return True
        return False


class ScorePattern:
    """Unnamed groups are scores, `step` is the step, and other named groups are extra metrics."""

    def __init__(self, text: str) -> None:
        try:
            self._pattern = pattern = re.compile(text)
        except re.error as error:
            raise EvofitError(f"--pattern is not a regular expression: {error}.") from None
        named = set(pattern.groupindex.values())
        self._score_groups = [k for k in range(1, pattern.groups + 1) if k not in named]
        if not self._score_groups:
            raise EvofitError("--pattern needs parentheses around the score, as in 'loss=(\\S+)'.")
        self.objective_count = len(self._score_groups)

    def get_next_step(self, previous: float, printed: float | None) -> float:
        """Matches are counted, unless the pattern has a step. Then only a step advances."""
        if "step" not in self._pattern.groupindex:
            return max(previous, 0) + 1
        return previous if printed is None else printed

    def parse_line(self, line: str) -> Iterator[ScoreMatch]:
        for match in self._pattern.finditer(line):
            if any(match[k] is None for k in self._score_groups):
                raise EvofitError(
                    f"A group of --pattern matched nothing in {line!r:.200}. Each group is a "
                    "score: write (?:...) for those that are not."
                )
            scores = tuple(filter(None, (_parse_group(match, k) for k in self._score_groups)))
            extras = {name: text for name, text in match.groupdict().items() if text is not None}
            step = _parse_group(match, "step") if extras.pop("step", None) else None
            for name, text in extras.items():
                with suppress(ValueError):
                    extras[name] = float(text)
            prefixes = tuple(line[match.start() : match.start(k)] for k in self._score_groups)
            if len(scores) < self.objective_count:
                yield ScoreMatch(None, line, prefixes)
            else:
                yield ScoreMatch(scores, line, prefixes, step.value if step else None, extras)


def _parse_group(match: re.Match[str], group: int | str) -> Quantity | None:
    """Return the one number in a group, whole even if the group captures only some digits."""
    line, (start, end) = match.string, match.span(group)
    nearby = _NUMBER.finditer(line, max(start - _CONTEXT, 0), end + _CONTEXT)
    numbers = [x for x in nearby if x.start() < end and x.end("number") > start]
    if len(numbers) == 1 and numbers[0].start() < start and line[numbers[0].start()] == "-":
        raise EvofitError(f"--pattern leaves out the minus sign in {line!r:.200}. Use (\\S+).")
    numbers = numbers or list(_NUMBER.finditer(match[group]))  # inside a word, as in "loss0.5"
    if len(numbers) > 1:
        raise EvofitError(
            f"--pattern matched {match[group]!r} in {line!r:.200}, which is not one number."
        )
    return _parse_quantity(numbers[0]) if numbers else None


def _parse_quantity(match: re.Match[str]) -> Quantity:
    quantity = Quantity(float(re.sub(r"[dD](?=[-+])", "e", match["number"])), match["unit"] or "")
    if match["hours"] or match["minutes"]:
        seconds = 3600 * int(match["hours"] or 0) + 60 * int(match["minutes"] or 0)
        return Quantity(seconds + (quantity.convert_to("s") or quantity.value), "s")
    return quantity


def find_last_number(lines: list[str]) -> ScoreMatch | None:
    """Return the last number in `lines`, unless an unreadable value follows it."""
    for i, line in reversed(list(enumerate(lines))):
        if numbers := list(_NUMBER.finditer(line)):
            prefix = line[: (last := numbers[-1]).start()]
            _check_unambiguous(prefix, last["number"], line)
            found = ScoreMatch((_add_larger_units(_parse_quantity(last), prefix),), line, (prefix,))
            for text, source in [(line[last.end() :], line), *((x, x) for x in lines[i + 1 :])]:
                if _UNREADABLE_VALUE.search(text) or found.is_retracted_by(text):
                    return ScoreMatch(None, source)
            return found
    return None


def _add_larger_units(quantity: Quantity, prefix: str) -> Quantity:
    """Complete a duration such as "1 min 30 s", whose larger parts end `prefix`."""
    seconds, size = quantity.convert_to("s"), KNOWN_UNITS.get(quantity.unit, ("", 0))[1]
    while seconds is not None and (part := re.search(r"(?<![\w.])(\d+) ?([a-z]+) $", prefix)):
        dimension, part_size = KNOWN_UNITS.get(part[2], ("", 0))
        if dimension != "time" or part_size <= size:
            break
        seconds, size, prefix = (
            seconds + int(part[1]) * part_size,
            part_size,
            prefix[: part.start()],
        )
        quantity = Quantity(seconds, "s")
    return quantity


def _check_unambiguous(prefix: str, number: str, line: str) -> None:
    """Raise if `number` may be the tail of 1,234.5, 0,25, 7/10, 1:23.4 or 0.9 ± 0.1."""
    for before, digits in (
        (r"\d,$", r"\d+|\d{3}\.\d+"),
        (r"\d['’\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]$", r"\d{3}(\.\d+)?"),
        (r"(?<![\w.])\d+/$", r"\d+"),
        (r"\d:$", r"[0-5]\d(\.\d+)?"),
        (r"\d\S* ?(±|\+/-|\+/|\+-) ?$", r".*"),
    ):
        if re.search(before, prefix[-_CONTEXT:]) and re.fullmatch(digits, number):
            raise EvofitError(
                f"The last number in {line!r:.200} may be part of a longer value. Print the score "
                "last, with a decimal point and no comma or other separator, or give --pattern."
            )


def find_score_label(line: str) -> str:
    """Return the word before the last number of `line`, which has one."""
    numbers = list(_NUMBER.finditer(line))
    label = _LABEL.search(line[: numbers[-1].start()]) if numbers else None
    return label[0] if label else ""


def read_last_lines(path: Path) -> list[str]:
    """Return the non-blank lines of the file's last megabyte."""
    with path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - _CHUNK_SIZE))
        return _decode_lines(file.read())


class LogTailer:
    """Reads the lines of a file that is still being written."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._partial_line = file, b""

    def read_new_lines(self, *, is_final: bool) -> Iterator[str]:
        while chunk := self._file.read(_CHUNK_SIZE):
            data = self._partial_line[-_CHUNK_SIZE:] + chunk
            end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
            self._partial_line = data[end:]
            yield from _decode_lines(data[:end])
        if is_final:
            yield from _decode_lines(self._partial_line)


def _decode_lines(data: bytes) -> list[str]:
    text = _ANSI_ESCAPE.sub("", data.decode(errors="replace")).replace("\N{MINUS SIGN}", "-")
    return [line for line in text.splitlines() if line.strip()]
