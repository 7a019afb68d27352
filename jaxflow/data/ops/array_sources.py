"""Makes a source of users' arrays, whole on a device or split over several."""

from collections.abc import Sequence
from typing import Any, cast

import jax
import numpy as np

from jaxflow.data.core.arrays import join_rows, pieces_of
from jaxflow.data.core.catalog import Catalog
from jaxflow.data.core.identity import Identity
from jaxflow.data.core.indexed import Operator
from jaxflow.data.core.metadata import Lineage, Metadata
from jaxflow.data.core.placing import part_count, replicate
from jaxflow.data.core.segments import Segments
from jaxflow.data.core.spec import Element, Spec
from jaxflow.data.ops.shared.boundaries import with_segments
from jaxflow.data.ops.sources import Arrays
from jaxflow.data.ops.split_sources import layout_for, split_arrays


def build(
    verb: str,
    trees: Sequence[Element],
    sharding: Any = None,
    segments: Segments | None = None,
    lineage: Lineage = Lineage.NONE,
) -> tuple[Operator, Catalog]:
    """One series for each tree, unless `segments` divides the rows otherwise."""
    identity = Identity(*jax.tree.leaves(trees)) if len(trees) == 1 else Identity()
    layout, source = layout_for(verb, sharding, trees), cast(Any, None)
    if layout is not None and part_count(layout, 0) > 1:
        spec, columns, lengths = pieces_of(verb, trees)
        meta = Metadata(sum(lengths), spec, lineage=lineage)
        source = split_arrays(meta, columns, layout, identity) if meta.size else None
    if source is None:
        tree, lengths = join_rows(verb, trees)
        meta = Metadata(sum(lengths), Spec.of(tree, skip_axes=1), lineage=lineage)
        source = Arrays(
            meta, tree if layout is None else replicate(tree, layout), identity=identity
        )
    catalog = Catalog(identity, np.array(lengths, np.int64))
    return with_segments(verb, source, segments or Segments.of(lengths)), catalog
