"""Speculative decoding: guesses the next few tokens and checks them in one pass, which reads the weights once."""

from hf_lowbit.engine.speculative.loop import speculate

__all__ = ["speculate"]
