"""Learners that predict from stored rows: kernel ridge regression and nearest neighbors."""
