"""What a run keeps from epoch to epoch, and where it keeps it."""
