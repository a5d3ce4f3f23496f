"""Translate each framework's events into calls on a `Monitor`."""
