"""What a model file says of its model, and the way back from it to predictions."""
