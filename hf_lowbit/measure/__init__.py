"""Measurements of quality, speed and memory, behind `hf-lowbit eval` and `hf-lowbit bench`."""
