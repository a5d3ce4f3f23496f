"""An adapter for each framework that takes callbacks."""
