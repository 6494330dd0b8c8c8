"""Bytes as data URIs, for a row or a request that has to be JSON."""

import base64
from typing import Any

_IMAGE_TYPES = {b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"GIF8": "gif", b"BM": "bmp"}


def data_uri(data: bytes) -> str:
    kind = (
        "webp"
        if data[8:12] == b"WEBP"
        else next((x for start, x in _IMAGE_TYPES.items() if data.startswith(start)), "")
    )
    return f"data:{f'image/{kind}' if kind else 'application/octet-stream'};base64,{base64.b64encode(data).decode()}"


def with_data_uris(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: with_data_uris(x) for name, x in value.items()}
    if isinstance(value, list):
        return list(map(with_data_uris, value))
    return data_uri(value) if isinstance(value, bytes) else value
