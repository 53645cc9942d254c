"""Takes the runs of one `reproduce` to completion, on this machine or on a cluster.

Start reading at `reconcile.py`.
"""
