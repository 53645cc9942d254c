"""Training one run. Everything in here imports torch, so only jobs import it."""
