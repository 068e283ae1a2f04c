"""The command line: compose a config, check it, and hand it to a launcher."""
