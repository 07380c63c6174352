"""GPTQ and measured sensitivities for a model that is already packed without data."""


def __getattr__(name: str) -> object:
    if name in ("Calibration", "warn_of_two_bits"):
        from hf_lowbit.hf import calibration

        return getattr(calibration, name)
    raise AttributeError(name)
