"""Milliseconds per feature, for the same aggregates of the same frames in memory.

taskset -c 0 python benchmarks/relational/speed.py evofit|featuretools|fastprop

The peers need an environment of their own: getML 1.5 has no build beyond Python 3.12. evofit's time
includes its join. The peers' times exclude loading the frames into them, and FastProp's fit.
"""

import os
import sys
import tempfile
import timeit
import warnings
from pathlib import Path

import pandas as pd

DATA = Path(os.environ.get("EVOFIT_DATA", Path(__file__).parents[3] / "shared" / "data"))
# task: (event table, key, the number of the main table's last rows, numeric columns)
TASKS = {
    "cdnow_repeat": ("purchases", "customer_id", None, ["number_of_cds", "dollar_value"]),
    "online_retail_reorder": ("invoices", "customer_id", None, ["total", "is_cancellation"]),
    "f1_finish_position": (
        "results",
        "driverId",
        1000,
        ["grid", "positionOrder", "points", "laps"],
    ),
}
FUNCTIONS = ("sum", "mean", "max", "min", "std", "last")  # of each column; and one count


def load_frames(task):
    table, key, row_count, columns = TASKS[task]
    main, events = (
        pd.read_csv(DATA / "relational" / task / f"{x}.csv.gz") for x in ("main", table)
    )
    main = main.tail(row_count or len(main)).reset_index(drop=True)
    main = pd.DataFrame({"key": main[key], "cutoff": pd.to_datetime(main["cutoff"])})
    times = pd.to_datetime(events["time"])
    return main, events[columns].astype(float).assign(key=events[key], time=times), columns


def prepare_evofit(main, events, columns):
    import evofit as ef
    from evofit.features.temporal.as_of import Function
    from evofit.relational.aggregates import Aggregate, Term
    from evofit.relational.features import RelationalFeatures

    relations, tables = [ef.Relation("events", "key", time_column="time")], {"events": events}
    features, _ = RelationalFeatures.fit(main, tables, relations, "cutoff")
    terms = [Term("number", ("events", column)) for column in columns]
    features.defaults = [
        Aggregate("events", Function(x), term) for term in terms for x in FUNCTIONS
    ]
    features.defaults.append(Aggregate("events", Function.COUNT))
    return lambda: features.transform(features.join_tables(main, tables))


def prepare_featuretools(main, events, columns):
    import featuretools as ft

    keys = pd.DataFrame({"key": pd.concat([main["key"], events["key"]]).unique()})
    entities = ft.EntitySet().add_dataframe(keys, "keys", index="key")
    entities.add_dataframe(events, "events", index="id", make_index=True, time_index="time")
    entities.add_relationship("keys", "key", "events", "key")
    features = [
        ft.Feature(entities["events"].ww[column], parent_dataframe_name="keys", primitive=primitive)
        for column, names in [("id", ["count"]), *((column, FUNCTIONS) for column in columns)]
        for primitive in map(ft.primitives.get_aggregation_primitives().get, names)
    ]
    cutoffs = main.rename(columns={"cutoff": "time"})
    return lambda: ft.calculate_feature_matrix(
        features, entities, cutoffs, include_cutoff_time=False
    )


def prepare_fastprop(main, events, columns):
    import getml

    roles = {"join_key": ["key"], "time_stamp": ["cutoff"], "target": ["y"]}
    population = getml.DataFrame.from_pandas(main.assign(y=main.index % 2), "main", roles=roles)
    roles = {"join_key": ["key"], "time_stamp": ["time"], "numerical": columns}
    peripheral = getml.DataFrame.from_pandas(events, "events", roles=roles)
    model = getml.data.DataModel(population.to_placeholder("population"))
    model.add(peripheral.to_placeholder("events"))
    model.population.join(model["events"], on="key", time_stamps=("cutoff", "time"))
    names = ["COUNT", "SUM", "AVG", "MAX", "MIN", "STDDEV", "LAST"]
    learner = getml.feature_learning.FastProp(
        aggregation=names, loss_function="SquareLoss", num_threads=1
    )
    pipeline = getml.Pipeline(data_model=model, feature_learners=[learner])
    pipeline.fit(population, {"events": peripheral}, check=False)
    return lambda: pipeline.transform(population, {"events": peripheral})


def measure_tasks(prepare):
    for task in TASKS:
        transform = prepare(*load_frames(task))
        row_count, feature_count = transform().shape
        seconds = min(timeit.repeat(transform, number=1, repeat=2))
        print(
            f"{task}: {row_count:,} rows, {feature_count} features,",
            f"{1000 * seconds / feature_count:.3g} ms each",
        )


def main(system):
    warnings.simplefilter("ignore")
    if system != "fastprop":
        return measure_tasks(
            {"evofit": prepare_evofit, "featuretools": prepare_featuretools}[system]
        )
    import getml

    with tempfile.TemporaryDirectory() as directory:
        getml.engine.launch(
            launch_browser=False,
            allow_remote_ips=False,
            allow_push_notifications=False,
            project_directory=directory,
            quiet=True,
        )
        try:
            getml.set_project("speed")
            return measure_tasks(prepare_fastprop)
        finally:
            getml.engine.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
