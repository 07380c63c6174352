"""Checks a request before Transformers' handlers see it, since they open any path or URL that they are given."""

import dataclasses
import json
import re
import reprlib
from typing import Any

from transformers import GenerationConfig

from hf_lowbit_cli.generation.settings import PLAIN_DECODING

# With no dot or backslash after a slash, it is no path out of a folder either.
DATA_URL = re.compile(r"data:[\w+-]+/\w[\w.+-]*(;[\w=.+-]+)*;base64,[A-Za-z0-9+/=\s]*", re.ASCII)
MEDIA_FIELDS = {
    "image_url": "image_url",
    "input_image": "image_url",
    "video_url": "video_url",
    "audio_url": "audio_url",
}
"""By the type of a message's part, the field with its URL."""
PROCESSOR_INPUTS = frozenset({"images", "videos", "audio", "conversation", "chat_template", "processor_kwargs"})
SAMPLER_FIELDS = ("seed", "frequency_penalty", "presence_penalty")
SHORTEST_UPLOAD = 3072
"""The handler tries an upload's base64 as a path first. That of so many bytes is too long for one."""


def generation_settings(body: dict[str, Any]) -> dict[str, Any]:
    """Takes the sampler's fields out of the body: the handlers would drop them, change their meaning or share them."""
    given = body.get("generation_config") or "{}"
    if not isinstance(given, str) or not isinstance(settings := json.loads(given), dict):
        raise ValueError("generation_config must be a string that holds a JSON object")
    # Any other would be an argument of `generate`, and some of those name a folder or a repository.
    if unknown := settings.keys() - {*vars(GenerationConfig()), *PLAIN_DECODING, *SAMPLER_FIELDS}:
        raise ValueError(f"generation_config has no setting {min(unknown)!r}")
    fields = {name: body.pop(name, None) for name in SAMPLER_FIELDS}
    fields |= {name: body.get(name) for name in ("temperature", "top_p")}
    ignored = {*PLAIN_DECODING, "transformers_version"}
    pairs = [*settings.items(), *fields.items()]
    settings = {name: value for name, value in pairs if value is not None and name not in ignored and name[0] != "_"}
    if settings.get("temperature") == 0:
        settings["do_sample"] = False
    elif settings.keys() & {"temperature", "top_p"}:
        settings.setdefault("do_sample", True)
    return settings


@dataclasses.dataclass(frozen=True)
class Rules:
    model: str
    chat_template: str
    fetches_media: bool = False

    def check_model(self, named: object) -> None:
        if named not in (None, self.model):
            raise ValueError(f"this server has only the model {self.model!r}, not {reprlib.repr(named)}")

    def check_upload(self, size: int) -> None:
        if size < SHORTEST_UPLOAD:
            raise ValueError(f"an audio file must have at least {SHORTEST_UPLOAD} bytes, and this has {size}")

    def checked(self, body: object, generates: bool) -> dict[str, Any]:
        """The body to pass on."""
        if not isinstance(body, dict):
            raise ValueError("the request must be a JSON object")
        self.check_model(body.get("model"))
        self._check_parts([body.get("messages"), body.get("input")])
        if isinstance(assets := body.get("assets"), dict):
            for asset in assets.values():
                self._check_asset(asset)
        if variables := body.get("chat_template_kwargs"):
            body["chat_template_kwargs"] = self._template_variables(variables)
        if generates:
            body["generation_config"] = json.dumps(generation_settings(body))
        return body

    def _check_url(self, url: object) -> None:
        is_web = isinstance(url, str) and url.startswith(("http://", "https://"))
        if not (self.fetches_media if is_web else isinstance(url, str) and DATA_URL.fullmatch(url)):
            other = ", or start the server with --fetch-media" if is_web else ""
            raise ValueError(
                f"the server does not open {reprlib.repr(url)}. "
                f"Send the content as a URL such as data:image/png;base64,...{other}"
            )

    def _check_parts(self, item: object) -> None:
        if isinstance(item, list):
            for one in item:
                self._check_parts(one)
        elif isinstance(item, dict):
            if (kind := str(item.get("type"))) in MEDIA_FIELDS:
                url = item.get(MEDIA_FIELDS[kind])
                self._check_url(url.get("url") if isinstance(url, dict) else url)
            elif kind == "input_audio":
                if isinstance(audio := item.get(kind), dict):
                    # Bare base64 can spell a path. The decoder finds the true format in the bytes.
                    audio["format"] = audio.get("format") or "wav"
                    audio = f"data:audio/{audio['format']};base64,{audio.get('data')}"
                self._check_url(audio)
            self._check_parts([item.get("content"), item.get("output")])

    def _check_asset(self, asset: object) -> None:
        if not isinstance(asset, dict) or not isinstance(content := asset.get("data_base64"), str):
            raise ValueError("an asset must be an object with its content in data_base64")
        if not content.startswith(("data:", "http://", "https://")):
            asset["data_base64"] = f"data:image/png;base64,{content}"
        self._check_url(asset["data_base64"])

    def _template_variables(self, variables: object) -> dict[str, Any]:
        """The processor gets any that the template does not use, so those pass only if they can name nothing."""
        if not isinstance(variables, dict):
            raise ValueError("chat_template_kwargs must be a JSON object")
        if inputs := variables.keys() & PROCESSOR_INPUTS:
            raise ValueError(f"chat_template_kwargs takes the template's variables, and not {min(inputs)!r}")
        words = set(re.findall(r"\w+", self.chat_template))
        return {name: value for name, value in variables.items() if name in words or isinstance(value, int | float)}
