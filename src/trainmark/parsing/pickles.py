"""Reading a pickle as plain data: containers, text, numbers, dates and numeric NumPy arrays.

A pickle can name any function to call. Here it can reach only the few below, and NumPy's own
constructors are behind stand-ins, as they would take raw bytes for pointers to objects.
"""

import collections
import datetime
import io
import pickle
import pickletools
import re
from typing import Any

import numpy as np

from trainmark.spec.errors import UserError


class _Number:
    """Stands in for numpy.dtype."""

    def __init__(self, code: str, *_flags: object) -> None:
        if not re.fullmatch(r"[biuf][1248]", code):
            raise UserError("it holds a NumPy array that is not of numbers. Save numbers only.")
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array(np.ndarray[Any, Any]):
    def __setstate__(self, state: Any) -> None:
        version, shape, number, fortran_order, content = state
        super().__setstate__((version, shape, number.dtype, fortran_order, _bytes(content)))


def _bytes(content: str | bytes, _encoding: str = "latin1") -> bytes:
    """Python 2, and protocols before 3, write bytes as Latin-1 text."""
    return content.encode("latin1") if isinstance(content, str) else content


def _empty_array(*_placeholders: object) -> _Array:
    return _Array((0,), np.uint8)


def _scalar(number: _Number, content: str | bytes) -> Any:
    value = np.frombuffer(_bytes(content), number.dtype)[0]
    # By way of text, so that float32's 0.1 is 0.1, as it is in a CSV file of the same values.
    return float(str(value)) if number.dtype.kind == "f" else value.item()


def _from_buffer(content: bytes, number: _Number, shape: tuple[int, ...], order: Any) -> Any:
    return np.frombuffer(content, number.dtype).reshape(shape, order=order).view(_Array)


_ALLOWED: dict[str, Any] = {
    "_codecs.encode": _bytes,
    "collections.OrderedDict": collections.OrderedDict,
    "datetime.datetime": datetime.datetime,
    "datetime.timedelta": datetime.timedelta,
    "datetime.timezone": datetime.timezone,
    "numpy.core.multiarray._reconstruct": _empty_array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.core.numeric._frombuffer": _from_buffer,
    "numpy.dtype": _Number,
    "numpy.ndarray": None,  # only ever an argument of _reconstruct
}


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        wanted = f"{module.replace('numpy._core', 'numpy.core')}.{name}"
        if wanted not in _ALLOWED:
            raise UserError(
                f"it asks for {module}.{name}, and loading that could run code. Only lists, "
                "dicts, text, numbers, dates and NumPy arrays are read from a pickle."
            )
        return _ALLOWED[wanted]


def load_plain(content: bytes) -> Any:
    try:
        # The unpickler sets memory aside for any length or memo index that a pickle declares.
        for opcode, argument, _ in pickletools.genops(content):
            if opcode.name.endswith("PUT") and int(argument or 0) > len(content):
                raise ValueError("a memo index is out of range")
        return _PlainUnpickler(io.BytesIO(content), encoding="latin1").load()
    except UserError:
        raise
    except Exception as error:  # pickle documents no bound on what bad bytes can raise
        raise UserError(
            f"it is damaged or cut short, or is not a pickle ({str(error)[:120]}). Copy it again."
        ) from error
