"""From the user's loaders to a fixed sample of batches."""
