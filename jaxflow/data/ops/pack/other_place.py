"""The host and the device name one place differently: the end of a document that is used up.

The host stays at that document, and the device goes on to the start of the next. A map before
`pack` decides which of the two packs, so a handle may have either.
"""

from typing import Any

import jax
import numpy as np

from jaxflow.data.core import wide
from jaxflow.data.core.documents import kept_lengths
from jaxflow.data.core.metadata import Lineage
from jaxflow.data.core.stream import Stream, count_of, int32
from jaxflow.data.host.boundary import drawable
from jaxflow.data.host.documents import arrays_of
from jaxflow.data.host.drawing import as_arrays, draw_all, passed_over
from jaxflow.data.host.nodes import decoder_of, records_from
from jaxflow.data.ops.pack.rule import Pack, Place
from jaxflow.errors import ReadError


def in_other_layout(pack: Pack, documents: Stream, state: Any, epoch: int) -> Any:
    """The state with the other name of its place, or None. `documents` has `records`."""
    held, offset, inner = pack.place_in(state)
    count = count_of(held)
    if offset:
        size, inner = _next_document(pack, documents, inner, epoch)
        if offset != size:
            return None
        place = Place(wide.words_of(count + 1), int32(), inner)
    elif count:
        first = documents.start()
        _, inner = passed_over(records_from(documents, first, epoch), first, count - 1)
        size, _ = _next_document(pack, documents, inner, epoch)
        place = Place(wide.words_of(count - 1), int32(size), inner)
    else:
        return None
    return pack, ((state[0], place) if pack.whole_documents else place)


def in_other_layout_on_device(pack: Pack, state: Any, epoch: int) -> Any:
    if Lineage.ON_HOST not in pack.meta.lineage:  # No change of maps takes it to the host.
        return None
    return in_other_layout(pack, drawable(pack.upstream), state, epoch)


def _next_document(pack: Pack, documents: Stream, state: Any, epoch: int) -> tuple[int, Any]:
    """The offset at which it is used up, and the state after it."""
    drawn = draw_all(records_from(documents, state, epoch), 1)
    if not drawn.size:
        return 0, state
    (item,) = decoder_of(documents).evaluate(drawn.records)
    fields = [] if type(item) is ReadError else jax.tree.leaves(arrays_of(item))
    tokens = int(
        kept_lengths(np.array(len(fields[0]) if fields else 0), pack.length, pack.too_long)
    )
    size = -(-tokens // pack.length) if pack.whole_documents else tokens
    return size, as_arrays(drawn.state_after(1), state)
