"""Explanations and evaluation of a fitted model.

| Module | Contents |
|---|---|
| `screening` | Each column's effect on the background, for rows with hundreds of columns |
| `shapley`, `importance` | Shapley values; permutation importance and partial dependence |
| `background` | The reference rows of both, and predictions for masked rows |
| `evaluation` | Metrics on labeled rows, with jackknife confidence intervals |
| `error_analysis` | Aggregates of the out-of-fold errors |
| `histograms`, `drift` | Each column's training distribution, and shifts from it |
"""
