"""Decoder layers as programs of the CPU core, with their KV cache and the proofs that they may run."""
