"""Reads the first records of host data while a pipeline is being built."""

from collections.abc import Iterator
from typing import Any

import jax

from jaxflow.data.core.faults import error_for
from jaxflow.data.core.metadata import map_inputs
from jaxflow.data.host.drawing import draw_all
from jaxflow.data.host.iterable import probing
from jaxflow.data.host.loader import recorded_error
from jaxflow.data.host.nodes import decoder_of, records_from
from jaxflow.data.ops.shared.in_order import as_stream
from jaxflow.data.ops.shuffle import RecordBuffer
from jaxflow.errors import ReadError


def _unshuffled(node: Any) -> Any:
    """Any record tells the shapes, so no buffer need be filled for them."""
    if isinstance(node, RecordBuffer):
        return _unshuffled(node.upstream)
    return map_inputs(_unshuffled, node)


def first_values(verb: str, node: Any) -> Iterator[Any]:
    """Its records' values, one by one. What is read from an iterable is kept to be read again."""
    stream = as_stream(_unshuffled(node))
    draw, stop = records_from(stream, stream.start(), 0), None
    while stop is None:
        with probing(stream), jax.core.eval_context():
            records, _, stop, _ = draw_all(draw, 1)
            values = decoder_of(stream).evaluate(records) if records.payloads else ()
        for value in values:
            if type(value) is ReadError:
                raise value
            yield value
    if isinstance(stop, ReadError):
        raise stop
    if stop:
        raise recorded_error(node, stop) or error_for(verb, stop, 0)
