"""What fits: the dry run, its estimates and its files."""
