"""Deadlines, kills, a cluster, awkward tables and long files. A failed check exits with 1.

python -m benchmarks.robustness deadline [ROWS...] | kills [COUNT] | automl_kills [COUNT]
    | cluster | awkward [SEED...] | streaming
"""

import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd

import evofit as ef
from benchmarks.common import DATA, ResourceMonitor, print_table
from evofit.storage import read_run


def make_mixed_table(rows, columns=20):
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(rows, columns))).add_prefix("x")
    X["shop"] = pd.Series(rng.integers(300, size=rows)).map("shop {}".format)
    X["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(900, size=rows), "D")
    return X, X["x0"] + X["x1"] * X["x2"] + (X["day"].dt.day_of_week > 4)


def check_deadline(*sizes):
    from sklearn.ensemble import HistGradientBoostingRegressor

    rows = {}
    for size in sizes or (500, 500_000):
        X, y = make_mixed_table(size)
        numbers = X.select_dtypes("number")
        for seconds in (2, 5):
            jobs = {
                "AutoRegressor": (ef.AutoRegressor(seconds, verbose=0), X, y),
                "AutoClassifier": (
                    ef.AutoClassifier(seconds, verbose=0),
                    X,
                    np.digitize(y, [0, 1]),
                ),
                "Autoencoder": (
                    ef.Autoencoder(time_budget=seconds, early_stopping=False),
                    numbers,
                    y,
                ),
            }
            if size == 500 and seconds > 2:  # its worker may need that long to start
                boosting = HistGradientBoostingRegressor(max_iter=10)
                search = ef.SearchCV(
                    boosting, {"learning_rate": ef.Float(0.01, 1)}, time_budget=seconds, cv=2
                )
                jobs["SearchCV"] = (search, numbers, y)
            for name, (model, table, target) in jobs.items():
                with ResourceMonitor() as usage:
                    model.fit(table, target)
                score = model.score(table[:500], target[:500])
                row = {"took": usage.seconds, "allowed": 1.05 * seconds + 1, "score": score}
                rows[f"{name}, {size:,} rows, {seconds} s"] = row
    table = pd.DataFrame(rows).T
    print_table("Seconds", table)
    return (table["took"] <= table["allowed"]).all()


SEARCH_SCRIPT = """
import sys, time, evofit as ef
ef.minimize(lambda p: time.sleep(0.001) or (p["x"] - 1) ** 2 + p["n"],
            {"x": ef.Float(-5, 5), "n": ef.Int(0, 9)}, int(sys.argv[2]), optimizer="sse", seed=0,
            run_dir=sys.argv[1], callbacks=[lambda _, t: print(t.number, flush=True)], verbose=0)
"""


def check_kills(count=200):
    """Kill at a random moment, start-up included; half the time, also tear a write in progress."""
    rng, announced = np.random.default_rng(0), []
    with tempfile.TemporaryDirectory() as root:
        directory, uninterrupted = Path(root, "killed"), Path(root, "whole")
        for _ in range(count):
            process = subprocess.Popen(
                [sys.executable, "-c", SEARCH_SCRIPT, directory, "999999"], stdout=subprocess.PIPE
            )
            if rng.random() < 0.2:
                time.sleep(rng.uniform(0, 0.25))
            else:
                announced.append(int(process.stdout.readline()))
                time.sleep(rng.uniform(0, 0.02))
            process.kill()
            announced += map(int, process.stdout.read().split())
            process.wait()
            if announced and rng.random() < 0.5:
                with (directory / "journal.jsonl").open("ab") as journal:
                    journal.write(
                        b'{"kind":"trial","number":17,"params":{"x":0.5'[: rng.integers(1, 45)]
                    )
        trials = read_run(directory).select_records("trial")
        subprocess.run(
            [sys.executable, "-c", SEARCH_SCRIPT, uninterrupted, str(len(trials))],
            check=True,
            capture_output=True,
        )
        same = [t["params"] for t in trials] == [
            t["params"] for t in read_run(uninterrupted).select_records("trial")
        ]
    lost = set(announced) - {trial["number"] for trial in trials}
    print(
        f"{count} kills, {len(trials)} trials: {len(lost)} lost, "
        f"{len(announced) - len(set(announced))} repeated; equal to an uninterrupted run: {same}"
    )
    return same and not lost and len(announced) == len(set(announced))


AUTOML_SCRIPT = """
import sys, evofit as ef
from benchmarks.robustness import make_mixed_table
ef.AutoRegressor(max_trials=int(sys.argv[2]), learners=["linear", "knn", "lightgbm"], cv=3,
                 n_jobs=1, run_dir=sys.argv[1], random_state=0, verbose=0
).fit(*make_mixed_table(300, 4))
"""


def check_automl_kills(count=20):
    """Kill soon after the journal has grown. The last model must be an uninterrupted run's."""
    rng, known, lost = np.random.default_rng(0), [], 0

    def make_command(directory, trials):
        return [sys.executable, "-c", AUTOML_SCRIPT, directory, str(trials)]

    def read_trials(directory):
        return (
            read_run(directory).select_records("trial") if (directory / "run.json").exists() else []
        )

    with tempfile.TemporaryDirectory() as root:
        directory, uninterrupted = Path(root, "killed"), Path(root, "whole")
        for _ in range(count):
            with subprocess.Popen(make_command(directory, 999_999)) as process:
                while len(read_trials(directory)) <= len(known) and process.poll() is None:
                    time.sleep(0.02)
                time.sleep(rng.uniform(0, 0.1))
                process.kill()
            genomes = [trial["genome"] for trial in read_trials(directory)]
            lost, known = lost + (genomes[: len(known)] != known), genomes
        for path in (directory, uninterrupted):
            subprocess.run(make_command(path, len(known) + 2), check=True)
        X, _ = make_mixed_table(300, 4)
        same = np.array_equal(ef.load(directory).predict(X), ef.load(uninterrupted).predict(X))
    print(f"{count} kills, {len(known)} trials: {lost} lost; equal to an uninterrupted run: {same}")
    return same and not lost


CLUSTER_SCRIPT = """
import sys
from distributed import LocalCluster
local = LocalCluster(n_workers=int(sys.argv[1]), threads_per_worker=1, processes=False,
                     protocol="tcp", host="127.0.0.1", dashboard_address="127.0.0.1:0")
print(local.scheduler_address, flush=True)
sys.stdin.read()
local.close()
"""


def check_cluster(workers=32, rounds=60):
    """The workers share one process, because 32 of their own would swamp a small machine."""
    from distributed import Client

    command, pipe = [sys.executable, "-c", CLUSTER_SCRIPT, str(workers)], subprocess.PIPE
    with (
        subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True) as local,
        Client(local.stdout.readline().strip()) as client,
    ):
        space = {f"x{j}": ef.Float(-5, 5) for j in range(10)}
        started = time.perf_counter()
        result = ef.minimize(
            lambda p: time.sleep(1) or sum(x * x for x in p.values()),
            space,
            workers * rounds,
            executor=client,
            seed=0,
        )
        print(f"{rounds / (time.perf_counter() - started):.1%} of worker time went to trials")
        ended = [trial.elapsed for trial in result.history]
        steady = (rounds - 2) / (ended[-workers - 1] - ended[workers - 1])
        print(f"{steady:.1%} without the first and last round")
    return len(result.trials) == workers * rounds


def check_streaming(rows=73_000, classes=300):
    """The peak memory of `evofit predict` on a file, and on one of 10 and 100 times the rows."""
    rng, results = np.random.default_rng(0), {}
    y = rng.integers(classes, size=rows)
    cells = 2 * rng.normal(size=(classes, 10))[y] + rng.normal(size=(rows, 10))
    X = pd.DataFrame(cells.round(4)).add_prefix("x")
    header, body = X.to_csv(index=False).split("\n", 1)
    model = ef.AutoClassifier(max_trials=1, learners=["linear"], cv=2, random_state=0, verbose=0)
    with tempfile.TemporaryDirectory() as root:
        saved, new, out = (Path(root, name) for name in ("model.evofit", "new.csv", "out.csv"))
        model.fit(X[:3000], y[:3000]).save(saved)
        for times in (1, 10, 100):
            with new.open("w") as file:
                file.writelines([header, "\n", *[body] * times])
            command = [sys.executable, "-m", "evofit", "predict", saved, new, "--out", out]
            with ResourceMonitor(include_self=False) as usage:
                subprocess.run(command, check=True)
            results[f"{rows * times:,} rows"] = {
                "file, MB": new.stat().st_size / 1e6,
                "peak, MB": usage.peak / 1e6,
            }
    table = pd.DataFrame(results).T
    print_table("Memory", table)
    return table["peak, MB"].max() < 1000


def check_awkward(*seeds):
    shared, failed, slowest = runpy.run_path(str(DATA.parent / "awkward_tables.py")), [], 0
    cases = [(seed, case) for seed in seeds or [0] for case in shared["cases"](seed)]
    for seed, case in cases:
        estimator_class = ef.AutoRegressor if case.task == "regression" else ef.AutoClassifier
        model = estimator_class(time_budget=5, random_state=seed, verbose=0)
        try:
            with ResourceMonitor() as usage:
                model.fit(case.train.drop(columns=case.target), case.train[case.target])
            slowest = max(slowest, usage.seconds)
            with tempfile.TemporaryDirectory() as directory:
                model.save(Path(directory, "model.evofit"))
                model = ef.load(Path(directory, "model.evofit"))
            if getattr(case.expect, "metric", None) == "auc":
                outcome = shared["score"](case, model.predict_proba(case.features)[:, 1])
            else:
                outcome = shared["score"](case, model.predict(case.features))
            passed = outcome >= case.expect.value
        except ef.EvofitError as error:
            outcome, passed = error, hasattr(case.expect, "text") and case.expect.text in str(error)
        print(seed, case.name, outcome, "" if passed else "FAILED", flush=True)
        failed += [] if passed else [case.name]
    print(f"{len(cases) - len(failed)} of {len(cases)} pass; the slowest fit took {slowest:.2f} s")
    return not failed


if __name__ == "__main__":
    checks = {
        f.__name__.removeprefix("check_"): f
        for f in (
            check_deadline,
            check_kills,
            check_automl_kills,
            check_cluster,
            check_awkward,
            check_streaming,
        )
    }
    sys.exit(not checks[sys.argv[1]](*map(int, sys.argv[2:])))
