"""Per-fold transformers, from encoded columns to a learner's float32 input.

| Module | Its job |
|---|---|
| `base` | The `Transformer` interface, and the training rows that one is fitted on |
| `imputation`, `encoding`, `scaling`, `projection`, `neighbors` | The transformers |
| `selection` | Univariate feature selection for wide tables |
| `preprocessor` | One candidate's pipeline of transformers |
"""
