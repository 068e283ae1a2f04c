"""`-m` and `sweep=`: many runs from one command, and the tables that compare runs."""
