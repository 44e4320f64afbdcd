"""Many samples on their way through a predictor, with reading, computing and writing at once."""
