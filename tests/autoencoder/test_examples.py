import runpy
from pathlib import Path


def test_anomalies_example_finds_the_injected_errors(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "anomalies.py"))
    reasons = names["reasons"]["column"].to_dict()
    assert reasons == {"A-0040": "total", "A-0400": "country", "A-0900": "delivered"}
    assert names["filled"].notna().all(axis=None)
    assert "A-0400" in Path("anomalies.html").read_text(encoding="utf-8")
