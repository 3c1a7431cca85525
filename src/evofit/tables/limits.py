"""Size limits, checked before an allocation that could make the machine swap."""

from evofit.utils.errors import EvofitError
from evofit.utils.memory import get_available_memory

MAX_ROWS = 100_000_000
MAX_COLUMNS = 50_000
MAX_CLASSES = 1_000


def check_shape(row_count: int, column_count: int) -> None:
    limits = (("rows", row_count, MAX_ROWS), ("columns", column_count, MAX_COLUMNS))
    for axis, count, limit in limits:
        if count > limit:
            raise EvofitError(f"The table has {count:,} {axis}; the limit is {limit:,}.")


def check_memory(
    required_bytes: float, operation: str, remedy: str = "Use fewer rows or columns"
) -> None:
    if required_bytes > (free_bytes := get_available_memory()):
        raise EvofitError(
            f"{operation} needs about {required_bytes / 1e9:.1f} GB of memory and "
            f"{free_bytes / 1e9:.1f} GB is free. {remedy}."
        )
