"""What cibuildwheel runs on each wheel: the core loads, and a small packed model agrees with the reference."""

import subprocess
import tempfile

from tiny import load, logits, relative_error, saved, tiny_model

from hf_lowbit.backends import native

if __name__ == "__main__":
    assert native.instruction_sets(), native.load_error()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        expected = logits(load(saved(tiny_model(), folder), backend="reference"))
        for name in native.instruction_sets():
            native.use_instruction_set(name)
            model = load(folder, backend="cpu", int8_activations=False)
            assert relative_error(logits(model), expected) < 1e-4, name
    subprocess.run(
        ["hf-lowbit", "run", "python", "-c", "import transformers, sys; sys.modules['hf_lowbit']"], check=True
    )
