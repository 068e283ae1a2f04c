"""Goes on where the data is not quite the run's: mended, grown, or new but with some old samples.

No key turns this on. It is loaded when the data differs from a run's record, and without it such
data is refused.
"""
