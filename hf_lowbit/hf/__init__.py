"""The Transformers quantizer, and the job that packs a model as it loads or in memory."""
