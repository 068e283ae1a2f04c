"""scripts/compare.py: from the folders of runs to a paper's table."""
