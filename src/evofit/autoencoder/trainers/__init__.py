"""Derivative-free training of the network. Importing a module here loads Numba."""
