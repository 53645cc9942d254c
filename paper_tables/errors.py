"""The error that the library raises for bad input."""


class TableError(ValueError):
    """A table cannot be used. The message says where the problem is, what it is and how to fix it."""
