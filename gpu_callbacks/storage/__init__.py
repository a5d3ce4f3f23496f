"""Read and write run folders, flat CSVs and nvidia-smi logs."""
