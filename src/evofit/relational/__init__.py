"""Point-in-time features from related tables. They become ordinary columns of the main table.

| Module | Its job |
|---|---|
| `relation` | `Relation`, the user's declaration of one table |
| `keys`, `times` | Match key columns; read times as comparable integers |
| `joins` | Join the tables to the rows of the main table, as of each row's cutoff |
| `aggregates` | What an aggregate is, its description, and its values |
| `features` | The fitted column types and aggregates, which a model stores |
| `adjustment` | Removes a category's effect from a number, such as an opponent's from goals |
| `training_table` | The main table with those columns, during a fit |
| `space`, `scoring`, `search` | The genomes of aggregates, their fitness, and their evolution |

All but `relation` import Numba, so other packages defer their imports of them.
"""
