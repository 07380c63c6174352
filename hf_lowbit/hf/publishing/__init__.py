"""Checkpoints that leave this process: folders written whole, model cards, uploads and exports."""
