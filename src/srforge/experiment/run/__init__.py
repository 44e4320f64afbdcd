"""A run folder: training into it, resuming it and evaluating it."""
