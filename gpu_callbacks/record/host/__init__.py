"""Read the CPU's side: cores, RAM and threads."""
