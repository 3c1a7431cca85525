"""Adapters for scikit-learn and Optuna."""
