"""Export a model of each table, compare its predictions with `predict`'s, and time one row of both.

python -m benchmarks.automl.serving --python bare/bin/python
python -m benchmarks.automl.serving --threads adult
"""

import argparse
import json
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import evofit as ef
from benchmarks.automl import onnx_alone, tables
from benchmarks.automl.systems import fit_evofit
from benchmarks.common import CACHE, compute_cached, print_table
from evofit.tables.columns import CategoryColumn, DateColumn
from evofit.tables.frames import DEFAULT_PARSE_OPTIONS

OUTPUT_DIRECTORY = CACHE / "automl" / "serving"
NAMES = [name for name in tables.NAMES if name != "app-reviews"]  # its one column is free text
MAX_ROWS = 5000


def load_or_fit_model(name, args):
    """A saved model of the table's training rows, or else a new one."""
    path = args.models / f"{name}.evofit"
    if not path.exists():
        fit_evofit(tables.load_table(name), args.seconds, exportable=True).__self__.save(path)
    return ef.load(path)


def get_predict_method(model):
    return getattr(model, "predict_proba", model.predict)


def get_onnx_input(column, cells):
    if isinstance(column, CategoryColumn):
        return cells.astype(object).fillna("").map(str).to_numpy(str)
    values = column.parse(cells, DEFAULT_PARSE_OPTIONS)
    if isinstance(column, DateColumn):
        return (values - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    return values


def run_onnx_process(name, python, *options):
    command = [
        python,
        onnx_alone.__file__,
        OUTPUT_DIRECTORY / f"{name}.onnx",
        OUTPUT_DIRECTORY / f"{name}.npz",
    ]
    return json.loads(subprocess.check_output([*command, *options]))


def export_model(name, args):
    model, X, path = (
        load_or_fit_model(name, args),
        tables.load_table(name).X_test[:MAX_ROWS],
        OUTPUT_DIRECTORY / name,
    )
    model.to_onnx(path.with_suffix(".onnx"))
    columns = {
        f"column {c.name}": get_onnx_input(c, X[c.name]) for c in model.model_.encoder.columns
    }
    np.savez(path.with_suffix(".npz"), expected=get_predict_method(model)(X), **columns)
    X[: onnx_alone.TIMED_ROWS].to_parquet(path.with_suffix(".parquet"))
    folds = sum(len(member.fold_models) for member in model.model_.members)
    size = {"models": folds, "MB": path.with_suffix(".onnx").stat().st_size / 1e6}
    return size | run_onnx_process(name, args.python)


def load_single_rows(name):
    X = pd.read_parquet(OUTPUT_DIRECTORY / f"{name}.parquet")
    return [X[i : i + 1] for i in range(len(X))]


def time_one_row(name, args):
    predict_ms = onnx_alone.measure_median_ms(
        get_predict_method(load_or_fit_model(name, args)), load_single_rows(name)
    )
    return run_onnx_process(name, args.python, "--time") | {"predict ms": predict_ms}


def get_autogluon_ms(name):
    """The quicker of its presets, as `benchmarks.automl.run` has cached them."""
    results = [
        json.loads(path.read_text()) for path in CACHE.glob(f"automl/autogluon*/60/{name}.json")
    ]
    return min((x["one_row_ms"] for x in results if "one_row_ms" in x), default=np.nan)


def compare_threads(name, args):
    predict, rows, rates = (
        get_predict_method(load_or_fit_model(name, args)),
        load_single_rows(name),
        {1: [], 8: []},
    )
    predict(rows[0])
    for threads in [1, 8] * 5:
        with ThreadPoolExecutor(threads) as pool:
            start = time.perf_counter()
            list(pool.map(predict, rows))
            rates[threads].append(len(rows) / (time.perf_counter() - start))
    for threads, measured in rates.items():
        print(f"{name}, {threads} threads: {np.median(measured):.0f} calls a second")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--python", default=sys.executable, help="one with onnxruntime and NumPy")
    parser.add_argument(
        "--models", type=Path, default=OUTPUT_DIRECTORY, help="a directory of NAME.evofit"
    )
    parser.add_argument("--seconds", type=int, default=60, help="to fit a model that is missing")
    parser.add_argument("--threads", nargs="+", choices=NAMES, help="compare 1 and 8 on these")
    parser.add_argument("--no-timing", action="store_true")
    parser.add_argument("--fresh", action="store_true", help="ignore cached results")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    results = {}
    for name in args.threads or args.tables:
        results[name] = compute_cached(
            f"automl/serving/{name}", partial(export_model, name, args), fresh=args.fresh
        )
        if args.threads:
            compare_threads(name, args)
        elif not args.no_timing:
            timing = partial(time_one_row, name, args)
            results[name] |= compute_cached(f"automl/serving/{name}-ms", timing, fresh=args.fresh)
            results[name]["AutoGluon ms"] = get_autogluon_ms(name)
    frame = pd.DataFrame.from_dict(results, orient="index").rename_axis("table")
    for peer in ("predict", "AutoGluon"):
        if f"{peer} ms" in frame:
            frame[f"× {peer}"] = frame[f"{peer} ms"] / frame["ONNX ms"]
    print_table("Exported models", frame.astype(object))


if __name__ == "__main__":
    main()
