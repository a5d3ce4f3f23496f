"""One fit's life: the check before it, alerts during it, saving, and the history of a callback."""
