"""What to pack, how, and whether it fits. Nothing here allocates a weight."""
