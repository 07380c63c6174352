"""`hf-lowbit serve`: OpenAI's API on the engine."""
