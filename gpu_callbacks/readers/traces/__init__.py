"""Reads traces of the PyTorch profiler into the tables and facts that a live fit gives."""
