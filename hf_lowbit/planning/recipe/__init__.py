"""What to pack, at which width and in which dtype."""
