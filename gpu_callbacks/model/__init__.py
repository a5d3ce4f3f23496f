"""The values that every other folder passes around: tables, facts, the diagnosis, ids and errors."""
