"""Fitted ensembles. This package predicts; `evofit.automl` selects the members.

| Module | Contents |
|---|---|
| `model`, `multioutput` | The model of one target, and of several with the same interface |
| `bagging` | One member: its fold models and their average |
| `meta_learner`, `second_level` | Stacking and greedy ensemble selection |
| `unknown_levels` | Marginalization over categories that were not seen in training |
| `conformal`, `error_scale` | Prediction intervals |
"""
