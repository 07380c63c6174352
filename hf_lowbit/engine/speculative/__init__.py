"""Speculative decoding: guesses the next few tokens and checks them in one pass, which reads the weights once."""
