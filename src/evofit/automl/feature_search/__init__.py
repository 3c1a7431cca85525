"""Evolves feature expressions on the blend's residuals, with the Stochastic Schemata Exploiter.

| Module | Its job |
|---|---|
| `operands` | The numbers and keys that a table offers, and suggested features |
| `spaces` | The genomes, and the expressions that they encode |
| `residuals` | Fitness and confirmation, both out of sample |
| `search` | One round of evolution, as a worker runs it |
| `controller` | When a round is due, and whether its features are accepted |
| `result` | The records of rounds, and their summary |
"""
