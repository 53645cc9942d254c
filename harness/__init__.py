"""Suites → run specs → token files → training → results, and the command line."""
