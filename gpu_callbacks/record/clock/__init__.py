"""Time each step, on the CPU's clock and on the GPU's."""
