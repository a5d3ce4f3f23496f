"""Run the user's program for `gpudiag run` and `gpudiag watch`, as if it had been started alone.

A side process, the reporter, samples the program and reports on it. It is in no process group of the job's, so it
outlives a kill. The program is started in one of two ways:

- `become`: a script for our own Python takes over this process, so nothing stands between it and its signals. It loads
  our code, and so can wait for the reporter as it exits.
- `supervise`: any other program cannot wait, so this process stays as its parent, in order that the command returns
  only when the report is complete. `relay.py` sees to it that each signal reaches the program once.
"""
