"""A whole packed model: its modules, back ends, summary and checkpoint."""
