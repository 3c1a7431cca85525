"""Tabulate the cached results of `run`, relative to the better of AutoGluon's two settings.

python -m benchmarks.automl.summary
"""

import json

import pandas as pd

from benchmarks.automl.tables import BUSINESS, CLASSIC, HELD_OUT
from benchmarks.common import CACHE, compute_geometric_mean, get_code_version, print_table

PEERS = ["autogluon 60 s", "autogluon-v150 60 s"]
SUITES = {"Business": BUSINESS, "Classic": CLASSIC}


def load_cached_results():
    """The peers' results, and evofit's for the code as it stands."""
    rows, version = [], get_code_version()
    for path in sorted(CACHE.glob("automl/*/*/*.json")):
        system, _, code = path.parts[-3].partition("@")
        if code in ("", version):
            names = {"system": f"{system} {path.parts[-2]} s", "table": path.stem.partition("@")[0]}
            rows.append(names | json.loads(path.read_text()))
    return pd.DataFrame(rows)


def summarize_ratios(ratios):
    ratios = ratios.dropna()
    return {
        "tables": len(ratios),
        "geometric mean": compute_geometric_mean(ratios),
        "without the best": compute_geometric_mean(ratios.drop(ratios.idxmin())),
        "held out": compute_geometric_mean(ratios[ratios.index.isin(HELD_OUT)]),
        "median": ratios.median(),
        "worst": ratios.max(),
        "lower on": (ratios < 1).sum(),
    }


def main():
    results = load_cached_results()
    means = results.groupby(["table", "system"]).mean(numeric_only=True)  # over the seeds
    errors = means["error"].unstack()
    reference = errors[PEERS].min(axis=1)
    for suite, names in SUITES.items():
        ratios = errors.div(reference, axis=0).reindex(names).dropna(axis=1, how="all")
        title = f"{suite} tables: test error, relative to AutoGluon at 60 s"
        print_table(title, ratios.assign(reference=reference), 4)
        print_table("Overall", pd.DataFrame({x: summarize_ratios(ratios[x]) for x in ratios}))
    print_table("The longest fit", results.groupby("system")[["fit_seconds"]].max())
    print_table("Trials", means["trials"].dropna().unstack())
    costs = ["full_fit_seconds", "mean_trial_seconds", "median_trial_seconds"]
    print_table("The cost of a trial after the portfolio", means.reindex(columns=costs).dropna())
    better = errors[PEERS].dropna(how="all").idxmin(axis=1)
    for measure in ("one_row_ms", "many_rows_seconds"):
        times = means[measure].unstack()
        peer = pd.Series({name: times.loc[name, system] for name, system in better.items()})
        times = times[[*PEERS, "evofit 60 s"]].assign(speedup=peer / times["evofit 60 s"])
        print_table(
            f"{measure}; the speedup is over the more accurate preset", times.dropna(how="all")
        )
    fractions = results.query("system == 'evofit 60 s'")["learners"].map(pd.DataFrame)
    fractions = pd.concat(fractions.tolist()).fillna(0).groupby(level=0)
    print_table(
        "Each learner's share of the fitting time and of the weight, at 60 s",
        fractions.mean().T.assign(most_weight=fractions.max().loc["weight"]),
    )


if __name__ == "__main__":
    main()
