"""Look at the user's model, loaders, datasets and batches, changing nothing."""
