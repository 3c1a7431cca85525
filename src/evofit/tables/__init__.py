"""Infer the column types of a table, parse its cells, and encode them as numeric features.

| Module | Contents |
|---|---|
| `frames`, `limits` | Conversion of the user's table to pandas, column lookup and size limits |
| `cells`, `numbers`, `dates`, `conventions` | Parsing of text cells |
| `file_scan` | The check of a whole file against the conventions that a model learned |
| `columns` | The four column types |
| `inference`, `number_inference`, `identifiers`, `targets` | Type inference |
| `encoder`, `encoded` | `TableEncoder` and its output |
| `onnx_ops`, `onnx_inputs` | The same encoding in ONNX |
"""
