"""The limits of a search, and the progress bar that shows them."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from time import monotonic

from evofit.utils.errors import check_count, check_positive


@dataclass
class Budget:
    """When to stop. The clock starts at construction. Change it only through its methods.

    Attributes:
        time_limit: in seconds.
        patience: stop after this many consecutive trials with no new best.
        reserved_seconds: the part of `time_limit` kept for the caller's work after the loop.
        start_time: on the `time.monotonic` clock, moved back by charged seconds.
    """

    max_trials: int | None = None
    time_limit: float | None = None
    patience: int | None = None
    reserved_seconds: float = 0.0
    start_time: float = field(default_factory=monotonic)

    def __post_init__(self) -> None:
        check_count("max_trials", self.max_trials, optional=True)
        check_positive("time_budget", self.time_limit, optional=True)
        check_count("patience", self.patience, optional=True)

    @property
    def elapsed_seconds(self) -> float:
        return monotonic() - self.start_time

    @property
    def remaining_seconds(self) -> float:
        return (self.time_limit or math.inf) - self.reserved_seconds - self.elapsed_seconds

    def charge_seconds(self, seconds: float) -> None:
        """Count time that was spent elsewhere, such as in the run being resumed."""
        self.start_time -= seconds

    def refund_seconds(self, seconds: float) -> None:
        """Stop counting `seconds` of the elapsed time."""
        self.start_time += seconds

    def reserve_seconds(self, seconds: float) -> None:
        """Replace `reserved_seconds`. A running loop uses the new value at once."""
        self.reserved_seconds = seconds


@contextmanager
def show_progress(
    verbose: int, budget: Budget, get_count: Callable[[], int], get_status: Callable[[], str]
) -> Iterator[None]:
    """Show the fraction of `budget` that is spent. It polls, so there is no cost per trial.

    If stderr is neither a terminal nor a notebook, only the final status is printed.
    """
    if not verbose:
        yield
        return
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    def render_bar() -> Table:
        time_fraction = budget.elapsed_seconds / (budget.time_limit or math.inf)
        fraction = max(time_fraction, get_count() / (budget.max_trials or math.inf))
        row = Table.grid(padding=(0, 1))
        row.add_row(ProgressBar(1, fraction, width=24), Text(format_line()))
        return row

    def format_line() -> str:
        return f"{budget.elapsed_seconds:.0f} s, {get_status()}"

    console = Console(stderr=True)
    if console.is_terminal or console.is_jupyter:
        with Live(console=console, get_renderable=render_bar, redirect_stdout=sys.stdout.isatty()):
            yield
    else:
        yield
        print(format_line(), file=sys.stderr)
