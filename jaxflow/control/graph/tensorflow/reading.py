"""GraphDef files, and the attributes and constants in them."""

import math
import os
from pathlib import Path
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np

from jaxflow.errors import GraphError

MAX_BYTES = 2**31
"""For a file, as protobuf itself limits it, and for all the constants once expanded."""

STRING = np.dtype(object)

# TensorFlow's number for each dtype, and the field that lists a constant's values.
_DTYPES: dict[int, tuple[Any, str]] = {
    1: (np.float32, "float_val"),
    2: (np.float64, "double_val"),
    3: (np.int32, "int_val"),
    4: (np.uint8, "int_val"),
    5: (np.int16, "int_val"),
    6: (np.int8, "int_val"),
    7: (object, "string_val"),
    8: (np.complex64, "scomplex_val"),
    9: (np.int64, "int64_val"),
    10: (np.bool_, "bool_val"),
    14: (jnp.bfloat16, "half_val"),
    17: (np.uint16, "int_val"),
    18: (np.complex128, "dcomplex_val"),
    19: (np.float16, "half_val"),
    22: (np.uint32, "uint32_val"),
    23: (np.uint64, "uint64_val"),
}


class Message(Protocol):
    """TensorFlow's own GraphDef object."""

    def SerializeToString(self) -> bytes: ...


Source = str | os.PathLike[str] | bytes | Message


def read_graph_def(source: Source) -> Any:
    """A GraphDef message from a path, bytes, or TensorFlow's own message; binary or text."""
    try:
        from google.protobuf import message, text_format
        from tensorboard.compat.proto.graph_pb2 import GraphDef
    except ImportError as error:
        raise ImportError(
            "import_graph_def reads files with the tensorboard package. Install jaxflow's graphdef "
            "extra, or run: pip install tensorboard"
        ) from error
    name, data = _contents(source)
    try:
        graph = text_format.Parse(data.decode("utf-8-sig"), GraphDef())
    except (UnicodeDecodeError, text_format.ParseError, RecursionError) as error:
        as_text = "not UTF-8" if isinstance(error, UnicodeDecodeError) else f"{error!s:.160}"
        try:
            graph = GraphDef.FromString(data)
        except message.DecodeError:
            raise _foreign(name, f"it parses neither as binary nor as text ({as_text!r})") from None
    if not graph.node or not all(node.name and node.op for node in graph.node):
        raise _foreign(name, "it has nodes with no name or op" if graph.node else "it has no nodes")
    return graph


def _contents(source: Any) -> tuple[str, bytes]:
    if isinstance(source, bytes | bytearray | memoryview):
        return "The data", bytes(source)
    if hasattr(source, "SerializeToString"):
        return "The message", source.SerializeToString()
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"import_graph_def: got {source!r:.60}. Pass a path, or a file's bytes.")
    path = Path(source).expanduser()
    if path.is_dir():
        raise _foreign(repr(str(path)), "it is a folder")
    if (size := path.stat().st_size) > MAX_BYTES:
        raise _foreign(repr(str(path)), f"it has {size:,} bytes, and the limit is {MAX_BYTES:,}")
    return repr(str(path)), path.read_bytes()


def _foreign(name: str, reason: str) -> GraphError:
    return GraphError(
        f"{name} is not a whole GraphDef: {reason}. Check that it is not cut short; a SavedModel, "
        "checkpoint or Keras file must first be frozen with TensorFlow."
    )


def dtype_of(number: int) -> np.dtype[Any] | None:
    """None for resources, variants, and quantized or reference types."""
    return np.dtype(_DTYPES[number][0]) if number in _DTYPES else None


def type_numbers(value: Any) -> list[int]:
    """The dtypes that an AttrValue names, if any."""
    return [value.type] if value.WhichOneof("value") == "type" else list(value.list.type)


def shape_of(shape: Any) -> tuple[int | None, ...] | None:
    return None if shape.unknown_rank else tuple(x.size if x.size >= 0 else None for x in shape.dim)


def attribute(value: Any) -> Any:
    """An AttrValue as a Python value. A function is given by name."""
    field = value.WhichOneof("value")
    if field == "list":
        lists = value.list.ListFields()
        return [_DECODERS[kind.name](item) for kind, items in lists for item in items]
    return _DECODERS[field](getattr(value, field)) if field in _DECODERS else None


def tensor_bytes(tensor: Any) -> int:
    itemsize = getattr(dtype_of(tensor.dtype), "itemsize", 0)
    return math.prod(max(x.size, 0) for x in tensor.tensor_shape.dim) * itemsize


def _tensor(tensor: Any) -> np.ndarray[Any, Any]:
    dtype, shape = dtype_of(tensor.dtype), [x.size for x in tensor.tensor_shape.dim]
    if dtype is None or min(shape, default=0) < 0:
        raise GraphError(f"its tensor has dtype number {tensor.dtype} and shape {shape}.")
    size, field = math.prod(shape), _DTYPES[tensor.dtype][1]
    if content := tensor.tensor_content:
        if dtype == STRING or len(content) != size * dtype.itemsize:
            raise GraphError(f"its {dtype}{shape} has {len(content):,} bytes: the file is damaged.")
        return np.frombuffer(content, dtype).reshape(shape)
    stored = (
        np.uint16 if field == "half_val" else np.finfo(dtype).dtype if dtype.kind == "c" else dtype
    )
    values = np.array(list(getattr(tensor, field)), stored).view(dtype)
    if len(values) > size:
        raise GraphError(f"its {dtype}{shape} has {len(values):,} values: the file is damaged.")
    if len(values) <= 1:  # The last value stands for all the rest, and none for zeros.
        return np.broadcast_to(values[0] if len(values) else np.zeros((), dtype), shape)
    return np.pad(values, (0, size - len(values)), mode="edge").reshape(shape)


_DECODERS: dict[str, Any] = {
    "s": lambda text: text.decode(errors="replace"),
    "i": int,
    "f": float,
    "b": bool,
    "type": dtype_of,
    "shape": shape_of,
    "tensor": _tensor,
    "func": lambda function: function.name,
}
