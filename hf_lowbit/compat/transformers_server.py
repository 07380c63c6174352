"""`transformers serve`, which documents only its command line."""

import inspect
import types
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from hf_lowbit.compat.lookup import find, lacks

load_image = find("transformers.image_utils", "load_image")
is_serve_available = find("transformers.utils.import_utils", "is_serve_available")


def _serve_command() -> Any:
    return find("transformers.cli.serve", "Serve")


def server_takes_an_engine() -> bool:
    run = getattr(_serve_command(), "run", None)
    return run is not None and "engine_connection" in inspect.signature(run).parameters


def stock_server_app(name: str, **options: Any) -> tuple[Any, PreTrainedModel, Any]:
    """The ASGI application of an older `transformers serve`, and the model and processor that it loaded itself."""
    if "non_blocking" not in inspect.signature(_serve_command()).parameters:
        raise lacks("transformers", "Serve(non_blocking=...)", "serving")

    class Unstarted(_serve_command()):  # type: ignore[misc]
        def start_server(self) -> None:
            pass

    command = Unstarted(name, non_blocking=True, **options)
    models = command._model_manager
    model, processor = models.load_model_and_processor(models.process_model_name(name))
    return command.server.config.app, model, processor


def server_app(
    name: str,
    model: PreTrainedModel,
    processor: PreTrainedTokenizerBase | ProcessorMixin,
    put_request: Callable[[tuple[Any, ...]], None],
    results: SimpleQueue[Any],
) -> Any:
    """The ASGI application of `transformers serve` alone, as each process of its `--api-server-count` runs it."""

    def part(module: str, member: str) -> Any:
        return find(f"transformers.cli.serving.{module}", member)

    loader = types.SimpleNamespace(
        load_config=lambda name: (model.config, model.generation_config), load_processor=lambda name: processor
    )
    state, connection = part("utils", "GenerationState")(), (types.SimpleNamespace(put=put_request), results, 0)
    models = part("model_manager", "ModelManager")(loader, state, force_model=name, engine_connection=connection)
    return part("server", "build_server")(
        models,
        part("chat_completion", "ChatCompletionHandler")(models, state),
        completion_handler=part("completion", "CompletionHandler")(models, state),
        response_handler=part("response", "ResponseHandler")(models, state),
        transcription_handler=part("transcription", "TranscriptionHandler")(models),
        systemone_handler=part("systemone", "SystemOneHandler")(models, state),
    )
