"""Any program as an objective, for `evofit tune`.

| Module | Its job |
|---|---|
| `command` | Renders the command line and the config template for a trial |
| `process` | Starts the program, and terminates every process that it leaves |
| `output` | Finds the scores in its output |
| `units` | Converts scores between units |
| `manifest` | Detects edits to the program's files, and stores the units of a study's scores |
| `program` | The objective that combines them |
"""
