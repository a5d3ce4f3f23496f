"""Measure a fit. Nothing here knows the rules."""
