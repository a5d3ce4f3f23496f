"""Read and write this package's own files: run folders and flat CSVs."""
