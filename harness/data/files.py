"""Two names for the modules that do not import them from their own modules yet."""

from harness.data import SEPARATOR
from harness.data.documents import uncompressed_name

__all__ = ["SEPARATOR", "uncompressed_name"]
