"""From text on a hub or a disk to token files, and from those to batches."""
