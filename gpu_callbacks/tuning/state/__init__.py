"""Save what a trial may change, and put it back: objects, iterators, files and the settings of the process."""
