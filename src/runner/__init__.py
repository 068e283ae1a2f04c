"""Everything around the loop: the command line, the config, launching, and the run folder.

You need not read it to train, or to change how training works.
"""
