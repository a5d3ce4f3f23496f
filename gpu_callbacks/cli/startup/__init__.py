"""Nothing imports this package. It holds the `sitecustomize` that `gpudiag run` puts on PYTHONPATH."""
