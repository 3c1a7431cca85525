"""Units of printed scores. A program that prints 950ms and then 1.2s has become slower."""

from typing import NamedTuple

_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_SECONDS |= {"nsec": 1e-9, "usec": 1e-6, "msec": 1e-3, "millisecond": 1e-3, "microsecond": 1e-6}
_SECONDS |= {"sec": 1, "second": 1, "min": 60, "minute": 60, "hr": 3600, "hour": 3600}
_SECONDS |= {f"{unit}s": factor for unit, factor in _SECONDS.items() if len(unit) > 2}
_PREFIXES = {"": 0, "k": 1, "K": 1, "M": 2, "G": 3, "T": 4}
# Unit -> its dimension, and its size in the dimension's base unit.
KNOWN_UNITS: dict[str, tuple[str, float]] = {
    **{unit: ("time", factor) for unit, factor in _SECONDS.items()},
    **{prefix: ("count", 1000**power) for prefix, power in _PREFIXES.items()},
    **{f"{prefix}B": ("bytes", 1000**power) for prefix, power in _PREFIXES.items()},
    **{f"{prefix}iB": ("bytes", 1024**power) for prefix, power in _PREFIXES.items() if prefix},
    "bytes": ("bytes", 1),
}


class Quantity(NamedTuple):
    value: float
    unit: str = ""

    def convert_to(self, unit: str) -> float | None:
        """Return the value in `unit`, or None if the two are not known to be comparable."""
        if unit == self.unit:
            return self.value
        (source, _, source_rate), (target, _, rate) = (x.partition("/") for x in (self.unit, unit))
        if source_rate != rate or source not in KNOWN_UNITS or target not in KNOWN_UNITS:
            return None
        (source_dimension, source_size), (dimension, size) = (
            KNOWN_UNITS[source],
            KNOWN_UNITS[target],
        )
        # Rounding to 15 digits undoes the error of the factors: 1.2 s is 1200.0 ms.
        converted = float(f"{self.value * source_size / size:.15g}")
        return converted if source_dimension == dimension else None
