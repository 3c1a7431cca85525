"""Shared utilities: array types, errors, random generators, thread and memory limits, Numba."""
