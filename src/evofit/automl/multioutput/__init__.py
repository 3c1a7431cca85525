"""Several targets in one run: an ordinary model for each, with shared work where it pays."""

MULTIOUTPUT_JOB = "several targets"  # stored in the run directory
