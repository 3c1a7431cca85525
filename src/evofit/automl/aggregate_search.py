"""Evolves the aggregates of related tables, between the validation plan and the first candidate.

The plan comes first, so that the holdout rows can be kept out of this search too.
"""

import math
import sys
import time
from dataclasses import replace

import numpy as np
import pandas as pd

from evofit.automl.config import FitRequest
from evofit.automl.dataset import Dataset
from evofit.automl.prepared_dataset import PreparedDataset, drop_encoded_columns
from evofit.features.text.generator import TextFeatures
from evofit.relational.aggregates import Feature
from evofit.relational.search import AggregateSearch, SearchData
from evofit.search.budget import Budget
from evofit.tables.encoded import EncodedTable, FeatureKind
from evofit.tables.encoder import TableEncoder
from evofit.tables.frames import normalize_name
from evofit.utils.arrays import Array
from evofit.utils.concurrency import limit_blas_threads

MAX_EVOLVED_AGGREGATES = 40
_MIN_ROWS, _MAX_OUTPUTS = 200, 4
_SEARCH_FRACTION, _TRANSFORM_FRACTION = 0.22, 0.08  # of the remaining time
_MIN_SEARCH_SECONDS = 0.3
_SECONDS_PER_EVENT = 2e-8  # of one aggregate; from benchmarks/relational/scale.py
_MAX_FEW_KEYS, _KEY_SAMPLE_SIZE = 20, 100_000
_UNTIMED_EPOCHS, _MAX_EPOCHS = 3, 100
_CLIPPED_FRACTION = 0.002  # of the targets at each end, so that a few rows do not dominate


def add_evolved_aggregates(
    request: FitRequest, prepared: PreparedDataset, table: EncodedTable, budget: Budget
) -> tuple[PreparedDataset, EncodedTable]:
    """Return `prepared` and `table` with the new columns, which the dataset's frame gains too, and
    without the join keys that the aggregates make redundant."""
    related, encoder, text = request.dataset.related, prepared.encoder, prepared.text
    assert related is not None
    with limit_blas_threads(), np.errstate(all="ignore"):
        gains, keys = _search_aggregates(request, prepared, table, budget)
        columns = related.finish(gains)
    if keys:
        indices = {encoder.feature_specs[j].column_index for j in keys}
        note = "it is a key that adds nothing to the related tables; to keep it, give it a type"
        text_count = table.texts.shape[1]
        encoder, table = drop_encoded_columns(encoder, table, indices, note)
        if table.texts.shape[1] < text_count:
            text = TextFeatures.fit(table.texts, None, None, 1, request.seed)
    if gains:
        columns = columns.iloc[prepared.rows]
        added = TableEncoder.fit(columns, dict.fromkeys(columns, "number"))
        encoder = replace(
            encoder,
            names=encoder.names + added.names,
            columns=encoder.columns + added.columns,
            notes=encoder.notes + [""] * len(added.names),
        )
        values = np.hstack([table.values, added.transform(columns).values], dtype=prepared.dtype)
        table = EncodedTable(values, table.texts)
    return replace(prepared, encoder=encoder, text=text), table


def _search_aggregates(
    request: FitRequest, prepared: PreparedDataset, table: EncodedTable, budget: Budget
) -> tuple[dict[Feature, float], list[int]]:
    """Return the accepted aggregates with their gains, and the indices of redundant keys."""
    dataset, rows, remaining = request.dataset, prepared.rows, budget.remaining_seconds
    related, seconds = dataset.related, _SEARCH_FRACTION * remaining
    assert related is not None and related.evaluator is not None
    has_data = len(rows) >= _MIN_ROWS and table.values.size and related.evaluator.joined.events
    if not has_data or seconds < _MIN_SEARCH_SECONDS:
        return {}, []
    is_timed, max_count = budget.time_limit is not None, MAX_EVOLVED_AGGREGATES
    if is_timed:
        cost = _SECONDS_PER_EVENT * related.evaluator.max_table_size
        max_count = min(max_count, int(_TRANSFORM_FRACTION * remaining / cost))
    deadline = time.monotonic() + seconds if is_timed else math.inf
    specs, keys = prepared.encoder.feature_specs, _list_key_indices(request, prepared, table)
    targets, link = _make_targets(dataset, prepared)
    data = SearchData(
        table.values, specs, targets, link, dataset.weights[rows], prepared.plan, rows, keys
    )
    search = AggregateSearch(data, related.features, related.evaluator, deadline)
    if request.config.breed_features and max_count:
        if request.config.verbose:
            print("Searching for aggregates of the related tables.", file=sys.stderr)
        search.evolve_features(max_count, _MAX_EPOCHS if is_timed else _UNTIMED_EPOCHS)
    return search.gains, search.find_redundant_keys()


def _list_key_indices(
    request: FitRequest, prepared: PreparedDataset, table: EncodedTable
) -> list[int]:
    """Return the features that are join keys with many values, unless an option names them."""
    config, encoder = request.config, prepared.encoder
    names = {
        normalize_name(a) for x in config.relations or () if not x.parent for a, _ in x.key_pairs
    }
    names -= {
        normalize_name(str(x))
        for x in (*(config.column_types or ()), *(config.monotonic_constraints or ()))
    }
    return [
        j
        for j, spec in enumerate(encoder.feature_specs)
        if spec.kind in (FeatureKind.NUMBER, FeatureKind.CATEGORY)
        and normalize_name(spec.name) in names
        and not (config.text_model and encoder.text_column_indices and spec.level_count)
        and len(np.unique(table.values[:_KEY_SAMPLE_SIZE, j])) > _MAX_FEW_KEYS
    ]


def _make_targets(dataset: Dataset, prepared: PreparedDataset) -> tuple[Array, str]:
    """Return up to `_MAX_OUTPUTS` columns of classes or clipped values, and their link."""
    datasets, columns = dataset.list_target_datasets(), []
    is_search_row = ~prepared.plan.holdout_mask
    for each in datasets:
        y = each.raw_y[prepared.rows]
        if class_count := len(each.classes):
            order = (-np.bincount(y[is_search_row & (y >= 0)], minlength=class_count)).argsort(
                kind="stable"
            )
            columns += [
                np.where(y < 0, np.nan, y == k)
                for k in order[: 1 if class_count == 2 else _MAX_OUTPUTS]
            ]
        else:
            y = prepared.objective.encode(y) if each is dataset else y
            limits = pd.Series(y[is_search_row]).quantile(
                [_CLIPPED_FRACTION, 1 - _CLIPPED_FRACTION]
            )
            columns.append(y.clip(*limits))
    if len(datasets) == 1:
        return np.column_stack(columns), prepared.objective.link
    frame = pd.DataFrame(np.column_stack(columns[: 2 * _MAX_OUTPUTS]))
    standardized = (frame - frame[is_search_row].mean()) / frame[is_search_row].std()
    return standardized.fillna(0).to_numpy(), "identity"
