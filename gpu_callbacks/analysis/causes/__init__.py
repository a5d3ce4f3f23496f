"""What several rules need to know about a cause: its line, its cure, and what stands in the way."""
