"""The Transformers side: loading, saving and publishing."""
