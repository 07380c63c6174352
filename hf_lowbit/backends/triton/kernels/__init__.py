"""The Triton kernels, which `launch.py` starts. Importing any of these modules imports Triton.

Only constants are annotated: the other arguments are pointers and blocks, and Triton reads annotations as types.
"""
