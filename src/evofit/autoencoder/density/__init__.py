"""Density models for anomaly scores and imputation, which are fitted in closed form."""
