"""Turns text from the hub or a disk into token files, and token files into batches."""
