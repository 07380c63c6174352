"""Answers of `generate` and `chat`, and the generation settings that every command starts from."""
