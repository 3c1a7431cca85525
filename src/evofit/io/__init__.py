"""Read and write table files. The entry points are `reader` and `writer`.

| Module | Contents |
|---|---|
| `streams` | Decompression and text decoding |
| `table_file` | The interface of an open file |
| `parquet`, `json_records` | Formats that name their columns |
| `records`, `delimited`, `excel` | Formats that are a grid of cells |
| `layout`, `header`, `row_filter`, `totals` | Locating the table in such a grid |
"""
