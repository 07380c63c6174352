"""What hardware there is, or is described."""
