"""What holds the GPU's memory, and how much of it grows with the batch."""
