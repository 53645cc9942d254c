"""Speed and memory beside the peers. Every figure is a ratio within one run."""
