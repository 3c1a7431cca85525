"""Forecaster against Chronos-2 and AutoGluon-TimeSeries."""
