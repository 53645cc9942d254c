"""Keeps two jobs from doing the same work at once."""

from slurm.locks import PATIENCE_SECONDS as LOCK_PATIENCE_SECONDS
from slurm.locks import alone

__all__ = ["LOCK_PATIENCE_SECONDS", "alone"]
