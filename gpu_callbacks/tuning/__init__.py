"""Measure what settings gain on this machine, by trials of the user's own step on their own data."""
