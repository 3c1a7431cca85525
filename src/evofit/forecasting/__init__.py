"""Probabilistic forecasts of many time series.

| Module | Responsibility |
|---|---|
| `frequency`, `seasons` | Timestamps to integer periods; the season lengths |
| `covariates`, `encoder`, `future` | A long table to a `History`; the rows to forecast |
| `panel`, `history` | The series as arrays on a regular grid; their keys |
| `target_transform`, `smoothing`, `features` | Local forecasts and lag features, as of an origin |
| `learners`, `candidates`, `portfolio` | Models on those features; the search space |
| `backtest`, `ensemble` | Rolling-origin evaluation; weights, calibration and prediction |
| `trainer`, `fitting`, `summary` | The search; its run directory; its description |
| `config`, `prediction`, `estimator` | `Forecaster` and its parameters |
"""
