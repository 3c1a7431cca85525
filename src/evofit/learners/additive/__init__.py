"""The generalized additive model: a lookup table for each feature and for a few pairs."""
