"""Suite files, the built-in suites, and the runs that they expand to."""
