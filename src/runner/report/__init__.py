"""Reading runs: the `Run` object, tables and curves."""
