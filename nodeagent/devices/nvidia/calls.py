"""Calls to NVML that a GPU or driver may not have."""

from collections.abc import Callable
from typing import Any

import pynvml

_NO_ANSWER = (
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_NOT_FOUND,
)


def optional(call: Callable[..., Any], *arguments: Any) -> Any:
    """Returns None for what this GPU or driver does not have. A broken GPU still raises."""
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in _NO_ANSWER:
            return None
        raise
