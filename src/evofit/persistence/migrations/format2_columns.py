"""The column inference of formats 1 and 2, whose run directories did not store their encoder."""

from collections import Counter
from pathlib import Path
from typing import override

import numpy as np
import pandas as pd

from evofit.storage import read_run
from evofit.storage.run_directory import HEADER_FILENAME
from evofit.tables.columns import Column, DateColumn, NumberColumn
from evofit.tables.dates import match_date_patterns
from evofit.tables.frames import FileTable
from evofit.tables.identifiers import is_row_identifier
from evofit.tables.inference import InferredColumn, TypeInferrer
from evofit.tables.number_inference import infer_number_column
from evofit.utils.arrays import Array


class Format2TypeInferrer(TypeInferrer):
    @override
    def parse_as_numbers(self, name: str, cells: pd.Series) -> tuple[NumberColumn, Array] | None:
        return infer_number_column(name, cells, self.options, allow_affixes=False)

    @override
    def infer_from_numbers(
        self, column: NumberColumn, values: Array, cells: pd.Series
    ) -> InferredColumn:
        return self.fit_number(column, values, cells)

    @override
    def choose_origin(self, finite_values: Array, cells: pd.Series) -> int:
        return 0

    @override
    def match_dates(self, sample: list[str], texts: list[str]) -> Array:
        return match_date_patterns(sample, respell=False)

    @override
    def make_date_column(self, name: str, cells: pd.Series, time_zone: str | None) -> DateColumn:
        is_aware = isinstance(cells.dtype, pd.DatetimeTZDtype)
        return DateColumn(name, time_zone=time_zone if is_aware else None, resolution="s")

    @override
    def are_names(self, words_per_cell: float, repeated_count: int, filled_count: int) -> bool:
        return False

    @override
    def merge_equal_levels(self, counts: Counter[str]) -> Counter[str]:
        return counts

    @override
    def has_informative_text(self, column: Column, cells: pd.Series) -> bool:
        return False


def adapt_autoencoder_input(table: FileTable, run_directory: Path) -> FileTable | pd.DataFrame:
    """Return `table`, or its numeric columns if a run of format 1 or 2 is being resumed."""
    if not (run_directory / HEADER_FILENAME).exists():
        return table
    run = read_run(run_directory)
    if run.job != "autoencoder" or "types" in run.settings:
        return table
    inferrer, columns = Format2TypeInferrer(table.options, drops_identifiers=True), {}
    for name, cells in table.frame.items():
        if numeric := inferrer.parse_as_numbers(str(name), cells):
            values = numeric[1]
            if not np.isnan(values).all() and not is_row_identifier(str(name), values):
                columns[str(name)] = values
    return pd.DataFrame(columns)
