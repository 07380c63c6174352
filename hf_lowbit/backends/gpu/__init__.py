"""The BitBLAS and Triton back ends. Neither library is imported until a layer needs it. See `docs/gpu.md`."""
