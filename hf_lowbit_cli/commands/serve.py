"""Serve a model through Transformers' OpenAI-compatible server."""

import argparse
import gc
import socket
import sys
import threading
from typing import Any

import transformers

from hf_lowbit import compat
from hf_lowbit.config import LowBitConfig
from hf_lowbit.hf.pretrained import load_config, load_model, load_processor, tokenizer_source
from hf_lowbit.planning.recipe.skeleton import packed_config
from hf_lowbit_cli.commands import options
from hf_lowbit_cli.generation.settings import prepare_to_answer
from hf_lowbit_cli.serving.engine import Engine
from hf_lowbit_cli.serving.generation import ForStockServer
from hf_lowbit_cli.serving.requests import Rules


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise ValueError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token is a small write
    return listener


def _stock_server(args: argparse.Namespace, config: LowBitConfig) -> tuple[Any, Any, Any]:
    has_flags = config.stated or config != LowBitConfig()
    if has_flags or packed_config(load_config(args.model, args.trust_remote_code)) is None:
        raise ValueError(
            f"the server of Transformers {transformers.__version__} takes only a packed checkpoint, with no "
            "quantization flags. Write one with `hf-lowbit quantize`, or upgrade Transformers to 5.27"
        )
    if tokenizer_source(args.model, trust_remote_code=args.trust_remote_code) != args.model:
        raise ValueError(
            f"the server of Transformers {transformers.__version__} needs the tokenizer in {args.model}. Save it there "
            f"with `hf_lowbit.load_tokenizer({args.model!r}).save_pretrained({args.model!r})`"
        )
    return compat.stock_server_app(args.model, device=args.device or "auto", trust_remote_code=args.trust_remote_code)


def application(args: argparse.Namespace) -> tuple[Any, Engine | None]:
    """Loads the model. An older Transformers runs it with no engine of ours."""
    from hf_lowbit_cli.serving.guard import Guard  # it needs the serving packages

    config, engine = options.config_from(args), None
    if compat.server_takes_an_engine():
        processor = load_processor(args.model, args.trust_remote_code)
        model = load_model(args.model, config, **options.loading_options(args))
        engine = Engine(model, processor, args.batch_size)
        app = compat.server_app(args.model, model, processor, engine.put, engine.results)
    else:
        app, model, processor = _stock_server(args, config)
        model.generate = ForStockServer(model, processor)
    tokenizer = getattr(processor, "tokenizer", processor)
    tokenizer.chat_template = tokenizer.chat_template or getattr(processor, "chat_template", None)
    prepare_to_answer(model, tokenizer)
    template = str(getattr(processor, "chat_template", None) or "")
    return Guard(app, Rules(args.model, template, args.fetch_media)), engine


def run(args: argparse.Namespace) -> None:
    if not compat.is_serve_available():
        raise ValueError('serving needs more packages: pip install "transformers[serving]"')
    import uvicorn

    # First, so that a port that is taken costs no loading.
    with _listen(args.host, args.port) as listener:
        app, engine = application(args)
        gc.freeze()  # a collection that walked all of Transformers would stall every stream
        server = threading.Thread(target=uvicorn.Server(uvicorn.Config(app)).run, args=([listener],), daemon=True)
        server.start()
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
        pace = f"up to {args.batch_size} requests" if engine and engine.can_batch else "one request"
        print(f"hf-lowbit: serving {args.model} at {url}, {pace} at a time", file=sys.stderr)
        # The model stays on the thread that loaded it: OpenMP's threads stop spinning once there is a second team.
        while server.is_alive():
            if engine is None:
                server.join(1)
            else:
                engine.work()
    raise RuntimeError("the server stopped; its error is above")
