"""A class per framework, which runs its own training loop over the batches of a trial."""
