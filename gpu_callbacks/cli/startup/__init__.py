"""Not a part of any import: see `sitecustomize`."""
