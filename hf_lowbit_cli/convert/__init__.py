"""From one checkpoint to a folder: the work of `hf-lowbit quantize` and `export`."""
