"""What a model file or a run from someone else may do."""
