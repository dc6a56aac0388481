"""NVIDIA's management library, which tells about GPUs without starting CUDA."""

from typing import Any


def start() -> str | None:
    """Why the driver cannot be asked, or None if it now can."""
    try:
        import pynvml
    except ImportError:
        return "nvidia-ml-py is not installed"
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
        return "no NVIDIA driver" if absent else f"the driver says: {error}"
    return None


def ask(query: str, *arguments: Any) -> Any:
    """The answer of `nvml<query>`, or None. Containers, MIG and consumer cards refuse some."""
    import pynvml

    try:
        return getattr(pynvml, f"nvml{query}")(*arguments)
    except (pynvml.NVMLError, AttributeError):  # not in this driver, or in these bindings
        return None
