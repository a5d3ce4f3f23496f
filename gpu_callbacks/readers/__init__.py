"""Read a run from any path, and from the files of other programs."""
