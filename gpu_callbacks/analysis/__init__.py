"""Turn measurements into findings. Nothing here imports torch."""
