"""Saving a packed model: folders written whole, model cards and the Hub."""
