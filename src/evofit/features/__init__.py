"""Table-wide features, which all candidates share.

| Module | Its job |
|---|---|
| `generator` | The `FeatureGenerator` protocol, and the batch of rows that one reads |
| `store`, `union` | All generated features: per fold in training, and fitted for prediction |
| `expressions` | The expression type, and one record per operator |
| `group_aggregates`, `expression_features` | Expressions on the training table, and on new rows |
| `text` | Features of free text |
| `temporal` | Aggregates of an entity's events before a cutoff |
"""
