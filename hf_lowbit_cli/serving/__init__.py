"""`hf-lowbit serve`: Transformers' server, and the engine that runs its requests on a packed model."""
