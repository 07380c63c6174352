"""Which images, sounds and videos a client may name. Transformers opens any path or URL that it is given."""

import re
import reprlib
from typing import Any

# With no dot or backslash after a slash, it is no path out of a folder either.
DATA_URL = re.compile(r"data:[\w+-]+/\w[\w.+-]*(;[\w=.+-]+)*;base64,[A-Za-z0-9+/=\s]*", re.ASCII)
PARTS = {
    "image_url": ("image", "image_url"),
    "input_image": ("image", "image_url"),
    "video_url": ("video", "video_url"),
    "audio_url": ("audio", "audio_url"),
    "input_audio": ("audio", "input_audio"),
}
"""By the type of a message's part, its medium and the field with its URL."""


def checked_url(url: object, fetches: bool) -> str:
    is_web = isinstance(url, str) and url.startswith(("http://", "https://"))
    if not isinstance(url, str) or not (fetches if is_web else DATA_URL.fullmatch(url)):
        other = ", or start the server with --fetch-media" if is_web else ""
        raise ValueError(
            f"the server does not open {reprlib.repr(url)}. "
            f"Send the content as a URL such as data:image/png;base64,...{other}"
        )
    return url


def media_part(part: dict[str, Any], fetches: bool) -> dict[str, str]:
    """The part as a processor takes it. No other key of the client's passes."""
    medium, field = PARTS[part["type"]]
    source = part.get(field)
    if isinstance(source, dict) and field == "input_audio":
        # Bare base64 can spell a path. The decoder finds the true format in the bytes.
        source = f"data:audio/{source.get('format') or 'wav'};base64,{source.get('data')}"
    elif isinstance(source, dict):
        source = source.get("url")
    return {"type": medium, "url": checked_url(source, fetches)}


def checked_asset(asset: dict[str, Any], fetches: bool) -> dict[str, Any]:
    """An image of `/v1/systemone`."""
    if not isinstance(content := asset.get("data_base64"), str):
        raise ValueError("an asset must be an object with its content in data_base64")
    is_url = content.startswith(("data:", "http://", "https://"))
    return asset | {"data_base64": checked_url(content if is_url else f"data:image/png;base64,{content}", fetches)}
