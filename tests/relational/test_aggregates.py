"""Aggregates against a plain pandas evaluation of each row, on random tables."""

import json

import numpy as np
import pandas as pd
import pytest

import evofit as ef
from evofit.features.temporal.as_of import Function, WindowKind
from evofit.relational.aggregates import Aggregate, Combination, deserialize_feature
from evofit.relational.features import RelationalFeatures
from evofit.relational.space import AggregateSpace

DAY = pd.Timedelta(days=1)
RELATIONS = [
    ef.Relation("orders", on={"shop": "shop", "customer": "buyer"}, time_column="at"),
    ef.Relation("lines", on="order_id", parent="orders"),
    ef.Relation("reviews", on="order_id", parent="orders", time_column="at"),
    ef.Relation("products", on="product", parent="lines"),
    ef.Relation("cards", on="customer"),
]


def make_tables(seed):
    """Unsorted, with missing values, ties, and events at a cutoff or a nanosecond from one."""
    rng = np.random.default_rng(seed)

    def draw_times(count):
        nanoseconds = rng.integers(40, size=count) * DAY.value + rng.integers(-1, 2, size=count)
        return pd.Series(pd.Timestamp("2024-03-01", tz="UTC") + pd.to_timedelta(nanoseconds))

    def drop_some(values):
        return pd.Series(values).mask(rng.random(len(values)) < 0.1)

    X = pd.DataFrame({"shop": rng.choice(["a", "b"], 12), "customer": rng.integers(4, size=12)})
    X["cutoff"] = draw_times(12).dt.tz_convert("Asia/Tokyo")
    orders = {
        "order_id": rng.permutation(150),
        "shop": drop_some(rng.choice(["a", "b", "c"], 150)),
        "buyer": drop_some(rng.integers(3, size=150)),
        "at": drop_some(draw_times(150)),
        "net_total": drop_some(rng.normal(50, 30, 150).round(1)),
        "tax_total": rng.integers(-1, 9, 150),
        "status": drop_some(rng.choice(["kept", "returned", "lost"], 150)),
        "clerk": rng.choice(list("abcdefghijkl"), 150),
    }
    lines = {"order_id": rng.integers(160, size=250), "product": rng.integers(6, size=250)}
    reviews = {"order_id": rng.integers(150, size=200), "at": draw_times(200)}
    tables = {
        "orders": orders,
        "lines": lines | {"quantity": rng.integers(1, 9, 250)},
        "reviews": reviews | {"stars": drop_some(rng.integers(1, 6, 200))},
        "products": {"product": range(5), "weight": rng.uniform(1, 9, 5).round(2)},
        "cards": {"customer": rng.integers(3, size=9), "limit": rng.normal(size=9)},
    }
    return X, {name: pd.DataFrame(table) for name, table in tables.items()}


def select_events(row, table, tables):
    """Return the events that `row` can see, oldest first, with columns named table.column."""
    named = {name: frame.add_prefix(f"{name}.") for name, frame in tables.items()}
    if table == "cards":
        return named["cards"][tables["cards"]["customer"] == row.customer].assign(at=row.cutoff)
    orders = tables["orders"]
    is_own = (orders["shop"] == row.shop) & (orders["buyer"] == row.customer)
    events = named["orders"][is_own].assign(at=lambda x: x["orders.at"]).dropna(subset="at")
    if table != "orders":
        events = named[table].merge(events, left_on=f"{table}.order_id", right_on="orders.order_id")
    if table == "lines":
        keys = {"left_on": "lines.product", "right_on": "products.product"}
        events = events.merge(named["products"], how="left", **keys)
    if table == "reviews":
        events["at"] = events["at"].where(events["at"] > events["reviews.at"], events["reviews.at"])
    return events[events["at"] < row.cutoff].sort_values("at", kind="stable")


def compute_term(events, term):
    if term.operator == "interval":
        return events["at"].diff() / DAY
    if term.operator == "day":
        return events["at"].dt.floor("D")
    values = events[".".join(term.column)]
    if term.operator in ("is", "is not"):
        labels = values.map(lambda x: "" if pd.isna(x) else x if isinstance(x, str) else f"{x:g}")
        return ((labels == term.constant) == (term.operator == "is")).astype(float)
    if term.operator in (">", "<="):
        return (
            ((values > term.constant) == (term.operator == ">")).astype(float).mask(values.isna())
        )
    if term.operator in ("number", "level"):
        return values
    other = events[".".join(term.other)]
    result = {"-": values - other, "*": values * other, "/": values / other}[term.operator]
    return result.replace([np.inf, -np.inf], np.nan)


def compute_expected(events, aggregate, cutoff):
    _, function, term, (kind, size), condition = aggregate
    events = events[compute_term(events, condition) == 1] if condition else events
    values = compute_term(events, term) if term else pd.Series(1.0, events.index)
    ages = (cutoff - events["at"]) / DAY
    if kind in (WindowKind.TIME_DECAY, WindowKind.EVENT_DECAY):
        distances = ages if kind == WindowKind.TIME_DECAY else np.arange(len(events))[::-1]
        weights = 0.5 ** (distances / size) * values.notna()
        total = (values * weights).sum()
        return total if function != Function.MEAN else total / (weights.sum() or np.nan)
    if kind == WindowKind.DURATION:
        values = values[events["at"] >= cutoff - size * DAY]
    values = (values.tail(size) if kind == WindowKind.LAST_EVENTS else values).dropna()
    ages = ages[values.index]
    if function == Function.TREND:  # of times that differ by more than nanoseconds
        if ages.max() - ages.min() < 1e-6 and ages.nunique() > 1:
            return None
        return -values.cov(ages) / ages.var() if ages.nunique() > 1 else np.nan
    return {
        Function.COUNT: values.count,
        Function.RECENCY: ages.min,
        Function.AGE: ages.max,
        Function.LAST: lambda: values.iloc[-1] if len(values) else np.nan,
        Function.STD: lambda: values.std(ddof=0),
        Function.DISTINCT: values.nunique,
    }.get(function, lambda: values.agg(function.value))()


def fit_random_features(X, tables, seed, count):
    features, evaluator = RelationalFeatures.fit(X, tables, RELATIONS, "cutoff")
    rng, sampled = np.random.default_rng(seed), []
    for table in evaluator.joined.events:
        space = AggregateSpace(table, features, evaluator)
        sampled += map(space.decode_genome, space.sample_genomes(rng, count).tolist())
    new = [x for x in sampled if x is not None and x not in features.defaults]
    features.add_evolved(dict.fromkeys(new, 0.0), evaluator.joined)
    return RelationalFeatures.from_data(json.loads(json.dumps(features.to_data())))


@pytest.mark.parametrize("seed", [0])
def test_aggregates_match_pandas(seed):
    X, tables = make_tables(seed)
    features = fit_random_features(X, tables, seed, 30)
    actual, rows = features.transform(features.join_tables(X, tables)), list(X[:6].itertuples())
    names = ("orders", "lines", "reviews", "cards")
    events = {name: [select_events(row, name, tables) for row in rows] for name in names}
    aggregates = [x for x in (*features.defaults, *features.evolved) if isinstance(x, Aggregate)]
    for aggregate in (x for x in aggregates if not (x.term and x.term.operator == "adjusted")):
        name = aggregate.describe("days")
        for row, visible, value in zip(
            rows, events[aggregate.table], actual[name][:6], strict=True
        ):
            expected = compute_expected(visible, aggregate, row.cutoff)
            if isinstance(value, str):  # a level
                assert value == str(expected), name
            elif expected is not None:
                assert value == pytest.approx(expected, rel=1e-4, abs=1e-6, nan_ok=True), name
    assert len(aggregates) > 60


@pytest.mark.parametrize("seed", [2])
@pytest.mark.filterwarnings("ignore:Table")
def test_events_at_or_after_a_cutoff_change_nothing(seed):
    X, tables = make_tables(seed)
    features = fit_random_features(X, tables, seed, 60)
    assert any("adjusted" in name for name in features.names)
    expected = features.transform(features.join_tables(X, tables))
    other, change_count = make_tables(seed + 100)[1], 0
    for cutoff in X["cutoff"].sort_values()[2::4]:
        changed, is_unaffected = dict(tables), X["cutoff"] <= cutoff
        # Every later row is replaced by another table's, moved to the cutoff or beyond it.
        for name in ("orders", "reviews"):
            is_later = tables[name]["at"] >= cutoff
            times = other[name]["at"].clip(lower=cutoff.tz_convert("UTC")).fillna(cutoff)
            changed[name] = tables[name].mask(is_later, other[name].assign(at=times), axis=0)
        later_ids = tables["orders"]["order_id"][tables["orders"]["at"] >= cutoff]
        changed["orders"]["order_id"] = tables["orders"]["order_id"]
        lines = tables["lines"]
        changed["lines"] = lines.assign(
            quantity=lines["quantity"].mask(lines["order_id"].isin(later_ids), 1e9)
        )
        actual = features.transform(features.join_tables(X, changed))
        assert actual[is_unaffected].astype(object).equals(expected[is_unaffected].astype(object))
        change_count += not actual.astype(object).equals(expected.astype(object))
    assert change_count


def test_one_row_gets_the_same_values_as_in_a_batch():
    X, tables = make_tables(0)
    features = fit_random_features(X, tables, 0, 30)
    batch = features.transform(features.join_tables(X, tables))
    for i in range(3):
        single = features.transform(features.join_tables(X[i : i + 1], tables))
        assert single.astype(object).equals(batch[i : i + 1].astype(object))


def test_adjusted_term_removes_the_opponents_effect():
    rng, strengths = np.random.default_rng(0), np.arange(12.0)
    team = rng.integers(12, size=4000)
    opponent = (team + rng.integers(-3, 4, size=4000)).clip(0, 11)  # of similar strength
    margin = strengths[team] - strengths[opponent] + rng.normal(size=4000)
    games = pd.DataFrame({"team": team, "opponent": opponent.astype(str), "margin": margin})
    games["opponent"], games["day"] = "club " + games["opponent"], np.arange(4000)
    X, relations = (
        pd.DataFrame({"team": range(12), "day": 4000}),
        [ef.Relation("games", "team", time_column="day")],
    )
    features, evaluator = RelationalFeatures.fit(X, {"games": games}, relations, "day")
    term = ["adjusted", ["games", "margin"], ["games", "opponent"], ""]
    feature = deserialize_feature(["games", "mean", term, ["last_events", 100], None])
    features.add_evolved({feature: 0.0}, evaluator.joined)
    slopes = np.polyfit(strengths, features.transform(evaluator).filter(like="mean of"), 1)[0]
    assert slopes[0] < 0.3 and slopes[1] > 0.8
    with pytest.raises(ef.EvofitError, match="pass the whole table"):
        features.join_tables(X[:1], {"games": games[games["team"] == 0]})


def test_one_table_in_two_roles_offers_their_difference():
    games = pd.DataFrame({"team": ["a", "a", "b", "b"], "goals": [1, 3, 0, 1], "day": [1, 2, 1, 2]})
    X = pd.DataFrame({"home": ["a", "b"], "away": ["b", "a"], "day": [3, 2]})
    relations = [ef.Relation(x, {x: "team"}, time_column="day") for x in ("home", "away")]
    features, evaluator = RelationalFeatures.fit(
        X, {"home": games, "away": games}, relations, "day"
    )
    space = AggregateSpace("home", features, evaluator)
    decoded = map(
        space.decode_genome, space.sample_genomes(np.random.default_rng(0), 3000).tolist()
    )
    by_name = {x.describe("days"): x for x in decoded if isinstance(x, Combination)}
    difference = by_name["(mean of home.goals) minus (mean of away.goals)"]
    assert evaluator.compute_feature(difference).tolist() == [1.5, -1]
