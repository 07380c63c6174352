"""`transformers serve` for packed checkpoints. It takes that command's arguments, and needs `transformers[serving]`.

    hf-lowbit quantize HuggingFaceTB/SmolLM2-360M-Instruct smol-4bit
    python examples/serve.py smol-4bit --host 127.0.0.1 --port 8000
    curl 127.0.0.1:8000/v1/chat/completions -H 'Content-Type: application/json' \\
        -d '{"model": "smol-4bit", "messages": [{"role": "user", "content": "Hello"}]}'
"""

import sys

from transformers.cli.transformers import app

# The server loads the model in a spawned process, which runs only this file's top level.
import hf_lowbit  # noqa: F401

if __name__ == "__main__":
    app(["serve", *sys.argv[1:]])
