"""The checks that `doctor` runs in a job, on the hardware that will train."""
