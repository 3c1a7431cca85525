"""Features of free text, and of categories whose spelling is informative.

| Module | Its job |
|---|---|
| `ngrams`, `embeddings` | The two vectorizers, which map distinct texts to a matrix |
| `ridge` | Ridge regression on such matrices |
| `generator` | A few dense features per matrix, for learners that cannot take it whole |
"""
