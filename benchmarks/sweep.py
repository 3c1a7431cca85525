"""Time every public feature on a small table, a long one and a wide one.

    python -m benchmarks.sweep [small] [long] [wide]

Each runs twice in a new process. "Cold" includes imports, "warm" is the second call. A command is
always cold. Fits have a fixed amount of work or a 5 s budget, so growth shows.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd

from benchmarks.common import ResourceMonitor, print_table
from benchmarks.robustness import make_mixed_table

SHAPES = {"small": (2000, 20), "long": (200_000, 20), "wide": (1000, 5000)}
SETUP = """
import pandas as pd
X = pd.read_parquet('t.parquet'); y = X.pop('y'); N = X.select_dtypes('number')
n, first = len(X), lambda p: p['x0']
"""
SPACE = "{f'x{j}': ef.Float(0, 1) for j in range(10)}"
MODEL = "ef.load('run/model.evofit')"
COMMANDS = [
    "--help",
    "fit t.csv --target y --time 5 --exportable --out run",
    "predict run/model.evofit t.csv --out p.csv",
    "predict run/model.evofit few.csv --interval 0.9 --explain 3 --out p.csv",
    "evaluate run/model.evofit t.csv",
    "export run/model.evofit --out m.onnx",
    "report run",
    "autoencode t.csv --hidden 8 --generations 1000 --out codes",
    "predict codes/model.evofit t.csv --out c.parquet",
]
ON_TABLES = {
    "AutoRegressor.fit, 5 s": "ef.AutoRegressor(5, verbose=0).fit(X, y)",
    "load, predict": f"{MODEL}.predict(X)",
    "load, importances, save": f"m = {MODEL}; m.importances(X); m.save('copy')",
    "load, predict_interval": f"{MODEL}.predict_interval(X)",
    "Autoencoder.fit_transform": "ef.Autoencoder(8, generations=1000).fit_transform(N)",
    "SearchCV, 10 trials": (
        "from sklearn.linear_model import Ridge; "
        "ef.SearchCV(Ridge(), {'alpha': ef.Float(0.1, 9)}, 10, cv=3).fit(N, y)"
    ),
}
SEARCHES = {
    "minimize, rows / 200 trials": f"ef.minimize(first, {SPACE}, n // 200, verbose=0)",
    "SSESampler, rows / 200 trials": (
        "import optuna; from evofit.integrations.optuna import SSESampler; "
        "optuna.create_study(sampler=SSESampler(0)).optimize("
        "lambda t: sum(t.suggest_float(f'x{j}', 0, 1) for j in range(10)), n // 200)"
    ),
    "Search, ES, rows / 2 trials": (
        f"s = ef.Search({SPACE}, 'es'); "
        "[s.tell(t := s.ask(), first(t.params)) for _ in range(n // 2)]; s.result().trials"
    ),
    "compare, rows / 100 trials": (
        f"ef.compare(first, {SPACE}, ['sse', 'es'], n_trials=n // 100, verbose=0).table"
    ),
    "SSE to a run directory, rows / 2 trials; warm resumes": (
        f"ef.minimize(first, {SPACE}, n // 2, optimizer='sse', run_dir='search', verbose=0)"
    ),
    "write_report of that run": "import evofit.report as r; r.write_report('search', 'r.html')",
}


def run_python(arguments, directory):
    with ResourceMonitor(include_self=False) as usage:
        process = subprocess.run(
            [sys.executable, *arguments], cwd=directory, capture_output=True, text=True
        )
    if process.returncode:
        raise RuntimeError(process.stderr)
    return usage, process.stdout


def time_features(shape, directory):
    X, y = make_mixed_table(*SHAPES[shape])
    X.assign(y=y).to_parquet(Path(directory, "t.parquet"))
    X.assign(y=y).to_csv(Path(directory, "t.csv"), index=False, float_format="%.5f")
    X.head(20).to_csv(Path(directory, "few.csv"), index=False, float_format="%.5f")
    for command in COMMANDS:
        usage, _ = run_python(["-m", "evofit", *command.split()], directory)
        yield f"`evofit {command}`", (usage.seconds, float("nan"), usage.peak / 1e9)
    for name, call in (ON_TABLES if shape == "wide" else ON_TABLES | SEARCHES).items():
        statement = f"import evofit as ef; {call}"
        timer = f"timeit.repeat({statement!r}, number=1, repeat=2, globals=globals())"
        usage, output = run_python(["-c", f"{SETUP}import timeit; print(*{timer})"], directory)
        yield name, (*map(float, output.split()), usage.peak / 1e9)


def main():
    for shape in sys.argv[1:] or SHAPES:
        with tempfile.TemporaryDirectory() as directory:
            rows = pd.DataFrame(
                dict(time_features(shape, directory)), ["cold", "warm", "peak GB"]
            ).T
            largest = max(path.stat().st_size for path in Path(directory).rglob("*.html"))
        title = "Seconds on {:,} rows × {:,} columns".format(*SHAPES[shape])
        print_table(f"{title}; the largest report has {largest / 1e6:.2f} MB", rows)


if __name__ == "__main__":
    main()
