"""From samples to batches of patches."""
