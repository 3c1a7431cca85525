import os
import shutil

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import evofit as ef
from evofit import report
from evofit.report.analysis import compute_gene_histories, compute_parameter_importance

MARKUP_STRINGS = [
    '<img src=x onerror="document.title=1">',
    "$a^{b$",
    "面積",
    "</svg><script>document.title=2</script>",
]


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("run")
    X = pd.DataFrame(rng.normal(size=(300, 4)), columns=MARKUP_STRINGS)
    y = np.array(MARKUP_STRINGS)[X.to_numpy().argmax(axis=1)]
    options = {"learners": ["linear", "knn"], "cv": 2, "n_jobs": 1, "verbose": 0, "random_state": 0}
    ef.AutoClassifier(max_trials=14, run_dir=path, **options).fit(X, y)
    return path


def test_report_in_a_browser_escapes_text_fetches_nothing_and_fits_the_viewport(run_directory):
    from playwright.sync_api import sync_playwright

    if not (browser := os.environ.get("CHROMIUM") or shutil.which("chromium")):
        pytest.skip("needs Chromium on PATH or in $CHROMIUM")
    report.write_report(run_directory, run_directory / "report.html")
    assert (run_directory / "report.html").stat().st_size < 3e6
    with sync_playwright() as playwright:
        page, requests = playwright.chromium.launch(executable_path=browser).new_page(), []
        page.on("request", lambda request: requests.append(request.url))
        page.goto((run_directory / "report.html").as_uri())
        assert page.title() == "evofit: AutoML run"
        assert page.locator("script, img").count() == 0
        assert [url for url in requests if not url.startswith("data:")] == [page.url]
        assert set(MARKUP_STRINGS) <= set(page.locator("td").all_text_contents())
        assert {"$a^{b$", "面積"} <= set(page.locator("svg text").all_text_contents())
        assert page.locator("header p").first.inner_text().startswith("Expected log_loss")
        assert page.locator("svg").count() >= 7
        assert page.locator("h2").all_inner_texts()[-3:] == [
            "What drives the predictions",
            "Where the errors are",
            "How the model was found",
        ]
        assert not page.get_by_text("Leaderboard").is_visible()
        page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
        for width in (1280, 375):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_plot_schemata_works_within_the_first_generation(houses, tmp_path):
    options = {"learners": ["linear", "knn"], "run_dir": tmp_path, "verbose": 0}
    ef.AutoRegressor(max_trials=2, **options).fit(*houses)
    assert isinstance(report.plot_schemata(tmp_path), Figure)
    report.write_report(tmp_path, tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "All trials were from the initial portfolio" in html and "converged" not in html


def test_write_report_accepts_a_truncated_journal(run_directory, tmp_path):
    shutil.copy(run_directory / "run.json", tmp_path)
    for size in (0, 5000):
        (tmp_path / "journal.jsonl").write_bytes(
            (run_directory / "journal.jsonl").read_bytes()[:size]
        )
        report.write_report(tmp_path, tmp_path / "report.html")
        assert "still going" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_plots_accept_a_model_and_its_html_repr_escapes_text(run_directory):
    model = ef.load(run_directory / "model.evofit")
    assert isinstance(report.plot_schemata(model), Figure)
    assert [gene.name for gene in compute_gene_histories(model.records_, 9)][:2] == [
        "linear",
        "knn",
    ]
    assert "Expected log_loss" in model._repr_html_() and "<img" not in model._repr_html_()
    with pytest.raises(ef.EvofitError, match="no residuals"):
        report.plot_residuals(model)


def test_model_plots_show_the_true_effects_errors_and_feature_search():
    rng, n = np.random.default_rng(0), 900
    X = pd.DataFrame({"x": rng.uniform(0, 1, n), "shop": rng.choice(["North", "South"], n)})
    X["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(0, 300, n), "D")
    noise = np.where(X["shop"] == "South", 2, 0.5) * np.where(X["day"] < "2024-08-01", 1, 3)
    options = {"learners": ["linear"], "cv": 2, "verbose": 0, "random_state": 0}
    model = ef.AutoRegressor(max_trials=1, **options).fit(X, 50 * X["x"] + rng.normal(0, noise))
    (curve,) = report.plot_effects(model).axes[0].lines
    assert curve.get_ydata() == pytest.approx(50 * curve.get_xdata(), abs=1)
    errors = report.plot_error_over_time(model).axes[0].lines[0].get_ydata()
    assert errors[-3:].mean() == pytest.approx(3 * errors[:8].mean(), rel=0.3)
    segments = [each["rows where"] for each in model.summary_["errors"]["segments"]]
    assert len(segments) == 2 and segments[1] == "shop is South"
    model.records_.get_latest_record("summary")["breeding"] = [
        {"round": 1, "operators": {"sum": 1}, "columns": {"x": 0.2}},
        {"round": 2, "operators": {"ratio": 0.5}, "columns": {"x": 0.9}},
    ]
    heat = report.plot_breeding(model).axes[0].images[0].get_array()
    assert heat.tolist() == [[0.2, 0.9], [None, None], [1, 0], [0, 0.5]]


def test_gene_histories_and_importances_find_the_relevant_parameters():
    space = {"act": ef.Choice(["a", "b", "c"]), "noise": ef.Float(0, 1), "x": ef.Float(0, 1)}
    options = {"seed": 0, "verbose": 0}
    loss = lambda p: (p["act"] != "b") + p["x"] / 5  # noqa: E731
    act, *_ = compute_gene_histories(
        ef.minimize(loss, space, 120, optimizer="sse", **options).records, 9
    )
    assert act.probabilities.sum(axis=0) == pytest.approx(1) and act.find_convergence()[1] == "b"
    importances = compute_parameter_importance(
        ef.minimize(loss, space, 300, optimizer="random", **options).records
    )
    assert importances["act"] > importances["x"] > 0.1 > importances.get("noise", 0)


def test_search_report_shows_failures_and_the_pareto_front(tmp_path):
    def compute_objectives(params):
        return params["x"] + 0 / (params["x"] < 0.8), 1 - params["x"]

    result = ef.minimize(
        compute_objectives, {"x": ef.Float(0, 1)}, 40, optimizer="sse", seed=0, verbose=0
    )
    report.write_report(result, tmp_path / "report.html")
    html = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "ZeroDivisionError" in html and "Pareto front" in html
    assert "Pareto front" in result._repr_html_()
