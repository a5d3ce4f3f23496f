"""Show reports and runs as text, plots and HTML."""
