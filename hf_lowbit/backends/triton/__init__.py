"""The Triton back end. Triton is not imported until a layer needs it. See `docs/gpu.md`."""
