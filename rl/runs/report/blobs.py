"""The bulky parts of the page, which a browser unpacks only when they are looked at."""

import base64
import json
import zlib
from typing import Any


def to_json(value: Any) -> str:
    return json.dumps(value, separators=(",", ":"), allow_nan=False)


def compress(value: Any) -> bytes:
    return zlib.compress(to_json(value).encode(), level=3)


def pack(value: Any) -> str:
    return base64.b64encode(compress(value)).decode()


class Blobs(list[str]):
    """Compressed data that the page unpacks only when it is needed."""

    def add(self, packed: str) -> int:
        self.append(packed)
        return len(self) - 1

    def html(self) -> str:
        return "\n".join(f'<script type="text/plain" id="blob-{n}">{blob}</script>' for n, blob in enumerate(self))
