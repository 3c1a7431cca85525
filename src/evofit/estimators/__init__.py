"""The scikit-learn estimators over `evofit.automl`, and their public methods."""
