"""Point-in-time aggregation: statistics of an entity's events before a cutoff.

| Module | Its job |
|---|---|
| `prefix_sums` | Counts, sums and means of index ranges, in constant time each |
| `as_of` | Sorts events by (key, time), finds each row's range, and aggregates it |
"""
