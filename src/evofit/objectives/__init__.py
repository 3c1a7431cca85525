"""Training objectives, link functions and evaluation metrics."""
