"""How long a fit would take with each fix."""
