"""The only code that knows older formats. It converts them once, on loading or on resuming.

`automl_models` and `automl_runs` apply the conversions in order. The other modules are named after
the last format that they read.
"""
