"""Data splits for validation.

| Module | Contents |
|---|---|
| `validation` | `ValidationPlan`, the source of every split of a fit |
| `splits`, `temporal` | Building a plan from `cv`, groups and times |
| `sampling` | How many rows and folds a time budget affords |
| `duplicates`, `time_order` | Detecting duplicated rows, repeated identifiers and temporal drift |

Workers import `validation` and `temporal`, so those load neither pandas nor scikit-learn.
"""
