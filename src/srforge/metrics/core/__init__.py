"""What every metric stands on: its inputs, masks, checks and scores."""
