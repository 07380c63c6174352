"""Serve a model through Transformers' OpenAI-compatible server."""

import argparse
import socket
import sys
import threading

import transformers

from hf_lowbit import compat
from hf_lowbit.cli import options
from hf_lowbit.cli.serving.engine import Engine
from hf_lowbit.config import LowBitConfig
from hf_lowbit.interop.pretrained import load_config, load_model
from hf_lowbit.recipe.skeleton import packed_config
from hf_lowbit_cli.launcher import register_in_children


def _listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise ValueError(f"cannot listen on {host}, port {port}: {error.strerror}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # a token is a small write
    return listener


def _serve_without_our_engine(args: argparse.Namespace, config: LowBitConfig) -> None:
    if config != LowBitConfig() or packed_config(load_config(args.model, args.trust_remote_code)) is None:
        raise ValueError(
            f"the server of Transformers {transformers.__version__} takes only a packed checkpoint, with no "
            "quantization flags. Write one with `hf-lowbit quantize`, or upgrade Transformers to 5.27"
        )
    register_in_children()
    loading = {"device": args.device or "auto", "trust_remote_code": args.trust_remote_code}
    compat.run_stock_server(args.model, host=args.host, port=args.port, **loading)


def run(args: argparse.Namespace) -> None:
    if not compat.is_serve_available():
        raise ValueError('serving needs more packages: pip install "transformers[serving]"')
    config = options.config_from(args)
    if not compat.server_takes_an_engine():
        return _serve_without_our_engine(args, config)
    # First, so that a port that is taken costs no loading.
    with _listen(args.host, args.port) as listener:
        processor = options.load_processor(args)
        model = load_model(args.model, config, **options.loading_options(args))
        if not model.can_generate():
            raise ValueError(f"{type(model).__name__} does not generate text")
        engine = Engine(model, processor, args.batch_size)
        parts = args.model, model, processor, listener, engine.put, engine.results
        server = threading.Thread(target=compat.run_server, args=parts, daemon=True)
        server.start()
        host, port = listener.getsockname()[:2]
        url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
        pace = f"up to {args.batch_size} requests" if engine.can_batch else "one request"
        print(f"hf-lowbit: serving {args.model} at {url}, {pace} at a time", file=sys.stderr)
        # The model stays on the thread that loaded it: OpenMP's threads stop spinning once there is a second team.
        while server.is_alive():
            engine.work()
    raise RuntimeError("the server stopped; its error is above")
