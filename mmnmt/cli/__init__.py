"""One thin module per command: `add_arguments(parser)` and `run_command(arguments)`."""
