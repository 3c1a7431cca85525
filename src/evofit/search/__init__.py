"""The search loop, and the interfaces built on it: `minimize`, `Search`, `compare` and programs."""
