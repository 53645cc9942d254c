"""What each command does. `harness.cli` only declares their options."""
