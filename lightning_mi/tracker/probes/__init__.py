"""From the user's data to each split's probe: a fixed sample of batches."""
