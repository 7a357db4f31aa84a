"""Decodes what the API server sends, whatever a user has put in the fields that we skip.

The server passes some JSON on as it was written, such as a claim's opaque parameters or any
object's managedFields. msgspec cannot even skip it if it is very deep or has half a surrogate pair.
"""

import re
from typing import TypeVar

import msgspec

T = TypeVar("T")

# Far below any field that gpuslice reads.
_MAX_DEPTH = 64
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:[89abAB]..(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]..\\u[dD])[c-fC-F]..)"
)


def decode(content: bytes | msgspec.Raw, kind: type[T]) -> T:
    """Raises only msgspec.DecodeError."""
    try:
        return msgspec.json.decode(content, type=kind)
    except msgspec.ValidationError:
        raise
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        text = bytes(content).decode(errors="replace").encode()
        # Now every backslash begins an escape, and every quote begins or ends a string.
        text = text.replace(rb"\\", rb"\u005c").replace(rb"\"", rb"\u0022")
        text = _LONE_SURROGATE.sub(b"?", text)
        return msgspec.json.decode(_shallow(text), type=kind)


def _shallow(content: bytes) -> bytes:
    """Puts an empty list or object in the place of each one that lies too deep."""
    # A loop over the brackets would hold up other pods. The agent has no other use for numpy.
    import numpy as np

    data = np.frombuffer(content, np.uint8)
    is_outside = ~np.logical_xor.accumulate(data == ord('"'))
    opens = is_outside & ((data == ord("[")) | (data == ord("{")))
    closes = is_outside & ((data == ord("]")) | (data == ord("}")))
    depths = np.cumsum(opens.view(np.int8) - closes.view(np.int8), dtype=np.int32)
    return bytes(data[depths - opens <= _MAX_DEPTH])
