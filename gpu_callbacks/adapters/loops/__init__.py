"""Training that takes no callback: a `with GPUDiag():` block, `track`, and a program under `gpudiag run`."""
