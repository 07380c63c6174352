"""Speed and memory, behind `hf-lowbit bench`."""
