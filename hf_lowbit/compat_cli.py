"""What the commands use of Transformers, whose server documents only its command line."""

import inspect
import socket
import types
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from hf_lowbit.compat import _find

load_image = _find("transformers.image_utils", "load_image")
is_serve_available = _find("transformers.utils.import_utils", "is_serve_available")


def _serve_command() -> Any:
    return _find("transformers.cli.serve", "Serve")


def server_takes_an_engine() -> bool:
    run = getattr(_serve_command(), "run", None)
    return run is not None and "engine_connection" in inspect.signature(run).parameters


def run_stock_server(name: str, **options: Any) -> None:
    """`transformers serve`, which loads the model itself."""
    _serve_command()(name, **options)


def run_server(
    name: str,
    model: PreTrainedModel,
    processor: PreTrainedTokenizerBase | ProcessorMixin,
    listener: socket.socket,
    put_request: Callable[[tuple[Any, ...]], None],
    results: SimpleQueue[Any],
) -> None:
    """The HTTP side of `transformers serve` alone, as each process of its `--api-server-count` runs it."""

    class ServeOurEngine(_serve_command()):  # type: ignore[misc]
        def run(self) -> None:
            self.loader = types.SimpleNamespace(
                load_config=lambda name: (model.config, model.generation_config), load_processor=lambda name: processor
            )
            super().run(listener, engine_connection=(types.SimpleNamespace(put=put_request), results, 0))

    ServeOurEngine(name)
