"""The one error that bad input raises."""


class TableError(ValueError):
    """A table that cannot be used. The message names the place, the cause and the remedy."""
