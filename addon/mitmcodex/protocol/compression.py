"""Decompress a request body without trusting it to stay small."""

import gzip
import io
import sys
import zlib

from mitmcodex.protocol import errors

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

__all__ = ["decompress", "zstd"]

_STEP = 1024 * 1024


def decompress(body: bytes, encoding: str, limit: int) -> bytes:
    encoding = encoding.strip().lower()
    if encoding in ("", "identity") or not body:
        return body
    if encoding not in ("zstd", "gzip"):
        raise errors.stop(f"the content-encoding {encoding!r} is not supported. Use zstd, gzip or none.")
    source = io.BytesIO(body)
    try:
        reader = zstd.ZstdFile(source) if encoding == "zstd" else gzip.GzipFile(fileobj=source)
        with reader, io.BytesIO() as output:  # closed, so that a refusal's traceback does not keep it
            while chunk := reader.read(_STEP):
                if output.tell() + len(chunk) > limit:
                    raise errors.too_large("the decompressed request", limit, "codex_max_body")
                output.write(chunk)
            return output.getvalue()
    except (EOFError, OSError, zlib.error, zstd.ZstdError):
        raise errors.stop(f"the request body is not valid {encoding}.") from None
