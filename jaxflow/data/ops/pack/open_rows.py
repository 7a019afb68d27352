"""Stores the open rows of `pack` as the positions of their documents, where those are indexed."""

import base64
import itertools
import json
import zlib
from typing import Any

import jax
import numpy as np

from jaxflow.data.core import wide
from jaxflow.data.core.metadata import Node, nodes_of
from jaxflow.data.handles.stream_state import Codec, HasCodec
from jaxflow.data.ops.pack.rule import OpenRows, Pack
from jaxflow.errors import HandleError


def _is_listed(part: Any) -> bool:
    return isinstance(part, OpenRows) and part.origins is not None


class _Listing(Codec):
    def without(self, held: Any) -> Any:
        return jax.tree.map(
            lambda part: None if _is_listed(part) else part, held, is_leaf=_is_listed
        )

    def fields(self, held: Any) -> dict[str, Any]:
        """For each pack and shard, its epoch and the runs in each row."""
        listed = []
        for rows in filter(_is_listed, jax.tree.leaves(held, _is_listed)):
            starts, origins = np.asarray(rows.starts), wide.unpack(rows.origins, np)
            shape = -1, *starts.shape[-2:]
            epochs = wide.unpack(rows.epoch, np).ravel().tolist()
            for epoch, flags, own in zip(
                epochs, starts.reshape(shape), origins.reshape(shape), strict=True
            ):
                each = [positions[row].tolist() for positions, row in zip(own, flags, strict=True)]
                first = min(itertools.chain(*each), default=0)
                listed.append(
                    [epoch if any(each) else 0, first, *(_runs(row, first) for row in each)]
                )
        text = json.dumps(listed, separators=(",", ":")).encode()
        return {"open": base64.b64encode(zlib.compress(text, 9)).decode()} if listed else {}

    def put_back(self, pipeline: Node, held: Any, like: Any, fields: dict[str, Any]) -> Any:
        text = fields.get("open")
        packs = (
            x
            for x in nodes_of(pipeline)
            if isinstance(x, Pack) and x.whole_documents and x.is_planned
        )
        listed = json.loads(zlib.decompress(base64.b64decode(text))) if text else []
        entries, leaves = iter(listed), iter(jax.tree.leaves(held))

        def reopened(pack: Pack) -> OpenRows:
            if (entry := next(entries, None)) is None:
                raise HandleError(
                    "The handle does not list the documents that wait in open rows, as this "
                    "stream's do. Build the pipeline as it was when the handle was made, or start "
                    "from init()."
                )
            epoch, first, *runs = entry
            return pack.reopened(pack.listing([_positions(row, first) for row in runs], epoch))

        def restored(part: Any) -> Any:
            if not _is_listed(part):
                return next(leaves)
            pack, shards = next(packs), part.epoch.shape[:-1]
            if not shards:
                return reopened(pack)
            return jax.tree.map(lambda *x: np.stack(x), *(reopened(pack) for _ in range(*shards)))

        return jax.tree.map(restored, like, is_leaf=_is_listed)


class ListsOpenRows(HasCodec):
    codec = _Listing()


def _runs(positions: list[int], end: int) -> list[int]:
    """Ascending positions as a gap and a count for each run of neighbours."""
    runs: list[int] = []
    for position in positions:
        if runs and position == end:
            runs[-1] += 1
        else:
            runs += position - end, 1
        end = position + 1
    return runs


def _positions(runs: list[int], end: int) -> list[int]:
    edges = list(itertools.accumulate(runs, initial=end))[1:]
    return [
        n for start, stop in zip(edges[::2], edges[1::2], strict=True) for n in range(start, stop)
    ]
