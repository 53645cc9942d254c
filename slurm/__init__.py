"""Runs callables to completion, on SLURM or on this machine. It knows nothing of what they compute.

Start reading at `executor.py`.
"""
