"""Error against the float model: KL divergence on text, and word error rate on speech."""
