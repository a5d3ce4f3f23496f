"""Sample Python stacks, to find the lines on which time is spent."""
