"""A module per command, each with `run(args)`, and the `options` that they share."""
