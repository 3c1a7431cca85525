"""The decisions that precede the search: rows, column types, objective and validation plan."""

import warnings
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from evofit.automl.config import AutoMLConfig, FitRequest
from evofit.automl.constraint_options import declare_monotonic_columns
from evofit.automl.dataset import Dataset
from evofit.ensemble.exposure import Exposure
from evofit.features.text.generator import TextFeatures
from evofit.model_selection.duplicates import find_duplicate_rows
from evofit.model_selection.identifier_screening import find_useless_identifiers
from evofit.model_selection.sampling import SamplingPlan, sample_rows
from evofit.model_selection.splits import make_validation_plan, reindex_splits
from evofit.model_selection.time_order import find_time_order_feature, parse_time_column
from evofit.model_selection.validation import ValidationPlan
from evofit.objectives.losses import Objective
from evofit.onnx_export import NotExportableError
from evofit.tables.columns import TextColumn
from evofit.tables.encoded import EncodedTable, FeatureKind
from evofit.tables.encoder import TableEncoder
from evofit.tables.inference import DECLARED_TYPE_NOTE
from evofit.tables.limits import check_memory
from evofit.utils.arrays import Array
from evofit.utils.errors import EvofitError
from evofit.utils.formatting import format_list

_MAX_EXACT_FLOAT32 = 2**22  # leaves headroom for larger values at prediction time


@dataclass(frozen=True)
class PreparedDataset:
    """Stored in the run directory, so that a resumed run is unaffected by changed heuristics.

    Attributes:
        rows: the indices of the dataset's rows in use, in the order that `plan` numbers them.
        dtype: of the encoded table; float32 unless that would lose significant digits.
    """

    rows: Array
    encoder: TableEncoder
    dtype: str
    objective: Objective
    plan: ValidationPlan
    notes: list[str]
    text: TextFeatures | None = None

    def encode_table(self, dataset: Dataset) -> EncodedTable:
        frame = dataset.select_rows(self.rows)
        table = self.encoder.transform(frame, options=dataset.parse_options)
        return EncodedTable(table.values.astype(self.dtype, copy=False), table.texts)

    def make_exposure(self, dataset: Dataset) -> Exposure | None:
        if (column := dataset.exposure) is None:
            return None
        mean = float(column.values[self.rows].mean())
        return Exposure.from_encoder(self.encoder, column.position, self.objective, mean)

    def to_data(self) -> dict[str, Any]:
        return {
            "rows": self.rows,
            "encoder": self.encoder.to_data(),
            "dtype": self.dtype,
            "task": self.objective.to_data(),
            "plan": self.plan.to_data(),
            "notes": self.notes,
            "text": self.text and self.text.to_data(),
        }

    @classmethod
    def from_data(cls, data: dict[str, Any]) -> PreparedDataset:
        encoder = TableEncoder.from_data(data["encoder"])
        plan = ValidationPlan.from_data(data["plan"])
        objective = Objective.from_data(data["task"])
        text = data.get("text") and TextFeatures.from_data(data["text"])
        return cls(data["rows"], encoder, data["dtype"], objective, plan, data["notes"], text)


def prepare_dataset(
    request: FitRequest, sampling: SamplingPlan, time_limit: float | None = None
) -> tuple[PreparedDataset, EncodedTable]:
    config, dataset, seed = request.config, request.dataset, request.seed
    rows = _select_rows(request, sampling.row_count)
    frame = dataset.select_rows(rows)
    column_types = declare_monotonic_columns(config, dataset)
    encoder = TableEncoder.fit(frame, column_types, dataset.parse_options)
    if config.exportable:
        encoder = _drop_text_columns(encoder, config)
    # Eight bytes per cell, twice in this process and about twice in each worker.
    table_bytes = 16 * len(frame) * (len(encoder.feature_specs) + len(dataset.classes))
    remedy = "Use fewer rows, columns or n_jobs"
    check_memory(table_bytes * (1 + config.worker_count), "This table", remedy)
    table = encoder.transform(frame, options=dataset.parse_options)
    objective = dataset.make_objective(rows, request.metric)

    notes, times = [], None if request.times is None else request.times[rows]
    if times is not None and (undated_count := np.isinf(times).sum()):
        notes.append(f"{undated_count:,} rows have a missing time, and count as the earliest.")
    is_temporal = request.cv == "time"
    if times is None and (is_temporal or (request.cv is None and request.splits is None)):
        index = find_time_order_feature(table.values, encoder.feature_specs)
        times = np.arange(len(rows)) if is_temporal else None
        if index is not None:
            dates = np.nan_to_num(table.values[:, index], nan=-np.inf)
            if is_temporal or dataset.detect_drift(rows, table.values, dates, objective, seed):
                order = _sort_oldest_first(dates)
                rows, table, times = rows[order], table[order], dates[order]
            if times is not None and not is_temporal:
                name = encoder.columns[encoder.feature_specs[index].column_index].name
                notes.append(
                    f"The rows are ordered by {name!r} and the target drifts, so the model is "
                    "validated on later rows than it is trained on. If new rows will be from the "
                    "same period, pass cv=5 (--cv 5)."
                )

    plan = _plan_validation(request, sampling, rows, table.values, times, notes)
    if config.text_model and not encoder.text_column_indices:
        raise EvofitError(
            f"text_model={str(config.text_model)!r} needs a text column, and X has none. Give a "
            "column the type text in column_types, or omit text_model."
        )
    encoder, table = _drop_useless_identifiers(request, rows, encoder, table, plan)
    text, dtype = None, _choose_dtype(table.values, encoder)
    if encoder.text_column_indices and not config.additive:  # that reads the word indicators
        model_name = str(config.text_model) if config.text_model else None
        text = TextFeatures.fit(table.texts, model_name, time_limit, config.worker_count, seed)
    prepared = PreparedDataset(rows, encoder, dtype, objective, plan, notes, text)
    return prepared, EncodedTable(table.values.astype(dtype, copy=False), table.texts)


def _plan_validation(
    request: FitRequest,
    sampling: SamplingPlan,
    rows: Array,
    values: Array,
    times: Array | None,
    notes: list[str],
) -> ValidationPlan:
    """`values` and `times` are those of `rows`. Messages for the user are appended to `notes`."""
    dataset, seed = request.dataset, request.seed
    groups = None if dataset.groups is None else dataset.groups[rows]
    duplicates = find_duplicate_rows(values, dataset.raw_y[rows], seed) if groups is None else None
    if duplicates is not None and (count := len(rows) - 1 - duplicates.max()) >= 0.01 * len(rows):
        notes.append(f"{count:,} rows are duplicates of others. No split separates them.")
    cv: Any = None if request.cv == "time" else request.cv
    if request.splits is not None:
        cv = reindex_splits(request.splits, rows, len(dataset.frame))
    strata = dataset.get_strata(rows)
    return make_validation_plan(
        cv, sampling, strata, groups=groups, duplicates=duplicates, times=times, seed=seed
    )


def _drop_useless_identifiers(
    request: FitRequest,
    rows: Array,
    encoder: TableEncoder,
    table: EncodedTable,
    plan: ValidationPlan,
) -> tuple[TableEncoder, EncodedTable]:
    """A column is kept if the user gave its type, or gave a text model that reads it."""
    pairs = zip(encoder.names, encoder.notes, strict=True)
    exempt = {name for name, note in pairs if note == DECLARED_TYPE_NOTE}
    if request.config.text_model:
        exempt |= {encoder.columns[j].name for j in encoder.text_column_indices}
    targets = request.dataset.make_screening_targets(rows)
    if not (useless := find_useless_identifiers(encoder, table, targets, plan, exempt)):
        return encoder, table
    note = "it is like an identifier and does not help; to keep it, give it a type"
    return drop_encoded_columns(encoder, table, useless, note)


def drop_encoded_columns(
    encoder: TableEncoder, table: EncodedTable, indices: Collection[int], note: str
) -> tuple[TableEncoder, EncodedTable]:
    """`indices` are into `encoder.columns`, and `note` is the reason that the user is given."""
    kept = [j for j in range(len(encoder.columns)) if j not in indices]
    names = {encoder.columns[j].name for j in indices}
    is_text_kept = np.isin(encoder.text_column_indices, kept)
    values = np.ascontiguousarray(table.values[:, np.isin(encoder.source_column_indices, kept)])
    reduced = replace(
        encoder,
        columns=[encoder.columns[j] for j in kept],
        notes=[
            note if x in names else old for x, old in zip(encoder.names, encoder.notes, strict=True)
        ],
        text_column_indices=[kept.index(j) for j in encoder.text_column_indices if j in kept],
    )
    return reduced, EncodedTable(values, table.texts[:, is_text_kept])


def _drop_text_columns(encoder: TableEncoder, config: AutoMLConfig) -> TableEncoder:
    """ONNX cannot tokenize, so free text is dropped and a wordy category stays a plain key."""
    kept = [column for column in encoder.columns if not isinstance(column, TextColumn)]
    names = [column.name for column in encoder.columns if isinstance(column, TextColumn)]
    if config.text_model or "text" in (config.column_types or {}).values() or (names and not kept):
        component = f"The free text in column {names[0]!r}" if names else "A text model"
        remedy = "Fit without it, or without exportable (--exportable)."
        raise NotExportableError.from_component(component, remedy)
    if names:
        message = f"Free text cannot be exported, so this fit leaves out {format_list(names)}."
        warnings.warn(message, stacklevel=6)
    notes = [
        "it is free text, which cannot be exported" if name in names else note
        for name, note in zip(encoder.names, encoder.notes, strict=True)
    ]
    return TableEncoder(encoder.names, encoder.has_names, kept, notes, [])


def _select_rows(request: FitRequest, row_count: int) -> Array:
    dataset, is_temporal = request.dataset, request.cv == "time" or request.times is not None
    rows = dataset.usable_rows
    if request.times is not None:
        rows = rows[_sort_oldest_first(request.times[rows])]
    elif is_temporal and row_count < len(rows):
        # The latest rows are kept, so the order must be known first. An even sample shows the
        # order of a whole table, and consecutive rows show the order within a series.
        types, options = request.config.column_types or {}, dataset.parse_options
        for sample in map(dataset.select_rows, (rows[:: 1 + len(rows) // 500], rows[:2000])):
            encoder = TableEncoder.fit(sample, types, options)
            values, specs = encoder.transform(sample, options=options).values, encoder.feature_specs
            if (index := find_time_order_feature(values, specs)) is not None:
                name = encoder.columns[specs[index].column_index].name
                times = parse_time_column(dataset.frame, name, types, options)
                rows = rows[_sort_oldest_first(times[rows])]
                break
    indices = sample_rows(dataset.get_strata(rows), row_count, is_temporal, request.seed)
    return np.asarray(rows[indices])


def _is_newest_first(times: Array) -> bool:
    finite = times[np.isfinite(times)]
    return len(finite) > 1 and bool(finite[0] > finite[-1])


def _sort_oldest_first(times: Array) -> Array:
    """Return a sorting permutation that orders ties alike in a table and in its reverse."""
    rows = np.arange(len(times))[:: -1 if _is_newest_first(times) else 1]
    return np.asarray(rows[times[rows].argsort(kind="stable")])


def _choose_dtype(values: Array, encoder: TableEncoder) -> str:
    """Long codes and timestamps need float64. Other numbers have few significant digits."""
    magnitudes = np.maximum(np.fmax.reduce(values), -np.fmin.reduce(values))
    for spec, magnitude, column in zip(encoder.feature_specs, magnitudes, values.T, strict=False):
        may_round = spec.kind == FeatureKind.INSTANT or magnitude > _MAX_EXACT_FLOAT32
        if may_round and (np.abs(column.astype(np.float32) - column) > 0).any():
            return "float64"
    return "float32"
