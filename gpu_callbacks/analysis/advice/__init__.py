"""What to advise: in each framework's words, for each kind of work, and for each card."""
