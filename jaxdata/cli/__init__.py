"""The `jaxdata` command: one module for each subcommand, with `define_flags` and `run`."""
