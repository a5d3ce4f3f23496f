"""Read the GPU: NVML's figures and PyTorch's allocator."""
