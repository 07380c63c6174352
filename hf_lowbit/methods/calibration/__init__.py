"""GPTQ and measured sensitivities for a model that is already packed without data."""
