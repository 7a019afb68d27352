"""Documents on the host: views of flat arrays, checks on users' objects, and padding."""

import contextlib
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxflow.data.core.arrays import is_numeric
from jaxflow.data.core.documents import too_long_for
from jaxflow.data.core.faults import unreadable
from jaxflow.data.core.masked import Masked
from jaxflow.data.core.placing import no_mesh, on_one_device
from jaxflow.data.core.spec import Array, Element, Spec
from jaxflow.data.core.stream import gather
from jaxflow.data.host import conversion, elements
from jaxflow.data.host.conversion import always_fits, is_suited
from jaxflow.data.host.files import File
from jaxflow.data.host.steps import Collated, Evaluation, Records, Step, Values
from jaxflow.errors import ReadError

CHUNK = 2**20
"""How many offsets are looked at together, so that no second array of them is made."""
_MIN_GATHERED = 2**12
_KIND = operator.attrgetter("ndim", "dtype")


class Spans(Step):
    """Documents as views of flat arrays. No token is read until it is copied."""

    lends_values = is_free = True

    def __init__(self, values: Element, offsets: Any) -> None:
        super().__init__("the documents")
        self._values, self._offsets = values, offsets
        self._structure = jax.tree.structure(values)

    @functools.cached_property
    def _files(self) -> list[File]:
        return [File.of(np.asanyarray(field)) for field in jax.tree.leaves(self._values)]

    @functools.cached_property
    def _offsets_file(self) -> File:
        return File.of(np.asanyarray(self._offsets))

    @property
    def token(self) -> Spec:
        return token_of(self._values)

    def bounds(self, numbers: Any) -> tuple[Array, Array]:
        offsets = self._offsets_file.rows
        return offsets[:-1][numbers].astype(np.int64), offsets[1:][numbers].astype(np.int64)

    @functools.cached_property
    def longest(self) -> int:
        parts = (self.bounds(slice(n, n + CHUNK)) for n in range(0, len(self._offsets) - 1, CHUNK))
        return max((int((ends - starts).max()) for starts, ends in parts), default=0)

    def values(self, records: Records, inputs: Sequence[Values]) -> Values:
        files = *self._files, self._offsets_file
        if cut := next((file.name for file in files if file.lost() > 0), None):
            problem = f"{cut} has been cut short since it was opened. Restore it, and resume."
            return [unreadable(f"{self.label(n)}: {problem}", n) for n in records.payloads]
        parts = list(map(slice, *(x.tolist() for x in self.bounds(records.payloads))))
        fields = [list(map(file.rows.__getitem__, parts)) for file in self._files]
        return as_documents(self._structure, fields)

    def label(self, position: int) -> str:
        return f"Document {position:,}"


class DeviceSpans(Spans):
    """Documents on an accelerator, which gathers the tokens of those that are asked for."""

    _is_fetched_whole = False

    def prepare_for_callbacks(self) -> None:
        self._is_fetched_whole = True

    def values(self, records: Records, inputs: Sequence[Values]) -> Values:
        if self._is_fetched_whole or not records.payloads:
            return super().values(records, inputs)
        starts, ends = self.bounds(records.payloads)
        edges = np.cumsum([0, *(ends - starts)])
        # Its length is a power of two, so that few programs are compiled.
        index = np.zeros(max(2 ** int(edges[-1]).bit_length(), _MIN_GATHERED), np.int32)
        index[: edges[-1]] = np.arange(edges[-1]) + np.repeat(starts - edges[:-1], ends - starts)
        with jax.core.eval_context(), no_mesh():
            tokens = _gathered(on_one_device(jax.tree.leaves(self._values)), index)
        fields = [np.split(field[: edges[-1]], edges[1:-1]) for field in jax.device_get(tokens)]
        return as_documents(self._structure, fields)


_gathered = jax.jit(gather)


def as_documents(structure: Any, fields: list[list[Array]]) -> list[Any]:
    if jax.tree_util.treedef_is_leaf(structure):
        return fields[0]
    return list(map(structure.unflatten, zip(*fields, strict=True)))


def token_of(document: Element) -> Spec:
    def token(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(leaf.shape[1:], conversion.device_dtype(np.dtype(leaf.dtype)))

    return Spec.of(jax.tree.map(token, document))


def arrays_of(item: Any) -> Element | None:
    """A user's document as arrays. None if it is masked, and ValueError if it is no document."""
    if type(item) is Masked:
        if np.ndim(item.mask):
            real = np.asarray(item.mask, bool)
            return jax.tree.map(lambda field: field[real], arrays_of(item.value))
        return arrays_of(item.value) if item.mask else None
    document = conversion.as_arrays(dict(item) if isinstance(item, Mapping) else item)
    lengths = {}
    for path, field in jax.tree.leaves_with_path(document):
        name = f"the field {jax.tree_util.keystr(path)}" if path else "it"
        if not field.ndim or not is_numeric(field.dtype):
            raise ValueError(
                f"{name} is {field.tolist()!r:.60}, which is no array of tokens. Tokenize text in "
                "host_map, and leave out what has no value for each token."
            )
        lengths[jax.tree_util.keystr(path)] = len(field)
    if not lengths:
        raise ValueError(f"it is {item!r:.60}. Leave missing documents out, or make them empty.")
    if len(set(lengths.values())) != 1:
        raise ValueError(
            f"its fields have the lengths {lengths}. Give each a value for each token."
        )
    return document


class Checked(NamedTuple):
    """Documents, up to the first that is faulty."""

    fields: list[list[Array]]
    lengths: Array
    error: ReadError | None


def checked(items: list[Any], token: Spec, decoder: Step, records: Records, owner: Step) -> Checked:
    """`owner` is the step that pads or packs them."""
    found = _checked_at_once(items, token) or _checked_in_turn(items, token, decoder, records)
    search = owner.id_search
    if not search.is_open(token):
        return found
    for number, fields in enumerate(zip(*found.fields, strict=True)):
        if search.is_due(token, fields) and (error := search.add(owner.name, token, fields)):
            return Checked([x[:number] for x in found.fields], found.lengths[:number], error)
    return found


def _checked_in_turn(items: list[Any], token: Spec, decoder: Step, records: Records) -> Checked:
    documents, error = list[Any](), None
    for item, payload, position in zip(items, *records, strict=False):
        try:
            if type(item) is ReadError:
                error = item
                break
            documents.append(_fields(item, token))
        except (ValueError, TypeError, IndexError) as problem:
            error = unreadable(f"{decoder.last_step(payload).label(position)}: {problem}", position)
            break
    fields = [[document[n] for document in documents] for n in range(len(token.leaves))]
    return Checked(fields, np.array(list(map(len, fields[0])), np.int64), error)


def _checked_at_once(items: list[Any], token: Spec) -> Checked | None:
    """None unless all are plain arrays that fit."""
    try:
        fields = [items.copy()]
        if not jax.tree_util.treedef_is_leaf(token.structure):
            fields = list(map(list, zip(*map(token.structure.flatten_up_to, items), strict=True)))
        fields = [
            list(map(conversion.as_array, field)) if type(field[0]) is list else field
            for field in fields
        ]
        for field, (shape, dtype) in zip(fields, token.leaves, strict=True):
            if len(real := list(filter(len, field))) < len(field):  # An empty one has any type.
                empty = np.empty((0, *shape), dtype)
                field[:] = [x if len(x) else empty for x in field]
            if not {np.ndarray}.issuperset(map(type, real)):
                return None
            kinds = set(map(_KIND, real))
            if not all(ndim == 1 + len(shape) and is_suited(dtype, given) for ndim, given in kinds):
                return None
            if shape and any(x.shape[1:] != shape for x in real):
                return None
        lengths, *others = (list(map(len, field)) for field in fields)
    except (AttributeError, IndexError, TypeError, ValueError):
        return None
    is_even = all(other == lengths for other in others)
    return Checked(fields, np.array(lengths, np.int64), None) if is_even else None


def _fields(item: Any, token: Spec) -> list[Array]:
    fields, structure = jax.tree.flatten(document := arrays_of(item))
    if document is None or (structure == token.structure and not len(fields[0])):
        return elements.blank(token, 0)
    pairs = zip(fields, token.leaves, strict=False)
    fits = all(x.shape[1:] == shape and is_suited(dtype, x.dtype) for x, (shape, dtype) in pairs)
    if structure != token.structure or not fits:
        raise ValueError(
            f"its tokens are {token_of(document)}, but the first document's were {token}. Give all "
            "the same fields and types."
        )
    return [conversion.unmasked("it", field) for field in fields]


def _all_fit(dtype: np.dtype[Any], pieces: Sequence[Array]) -> bool:
    return all(always_fits(dtype, given) for given in {piece.dtype for piece in pieces})


def join_into(pieces: Sequence[Array], result: Array) -> None:
    """Stores unmasked pieces end to end."""
    if _all_fit(result.dtype, pieces):
        np.concatenate(pieces, out=result)
    elif _have_an_exact_common_type({piece.dtype for piece in pieces}):
        conversion.store("a document", np.concatenate(pieces), result)
    else:
        targets = np.split(result, np.cumsum([len(piece) for piece in pieces[:-1]]))
        for piece, target in zip(pieces, targets, strict=True):
            conversion.store("a document", piece, target)


def _have_an_exact_common_type(dtypes: set[np.dtype[Any]]) -> bool:
    """Integers must stay integers, since they are judged more strictly than floats."""
    with contextlib.suppress(TypeError):
        return len({each.kind in "biu" for each in (*dtypes, np.result_type(*dtypes))}) == 1
    return False


def padded_spec(token: Spec, length: int) -> Spec:
    return Spec.of(Masked(token.tree(length), jax.ShapeDtypeStruct((length,), bool)))


class Padding(Step):
    """Gives each document as a `Masked` of one length. A payload is its input's."""

    def __init__(self, upstream: Step, token: Spec, length: int, too_long: str) -> None:
        super().__init__("pad")
        self.inputs = [upstream]
        self.upstream, self._token, self._length, self._too_long = upstream, token, length, too_long
        self.spec, self._places = padded_spec(token, length), np.arange(length, dtype=np.int32)

    def requests(self, records: Records) -> list[tuple[Step, Records]]:
        return [(self.upstream, records)]

    def values(self, records: Records, inputs: Sequence[Values]) -> Values:
        for number, item in enumerate(inputs[0]):
            yield filled_row(self.spec, functools.partial(self._fill, [item], records.at([number])))

    def fill(self, records: Records, columns: list[Array], evaluation: Evaluation) -> Collated:
        values, start = evaluation.values(self.upstream, records), 0
        for items in [values] if type(values) is list else elements.in_parts(values):
            own = slice(start, start + len(items))
            count, error = self._fill(items, records.at(own), [column[own] for column in columns])
            start += count
            if error is not None:
                return Collated(start, error)
        return Collated(start, None)

    def _fill(self, items: list[Any], records: Records, columns: list[Array]) -> Collated:
        length = self._length
        fields, lengths, error = checked(items, self._token, self.upstream, records, self)
        count = len(lengths)
        if self._too_long == "raise" and lengths.max(initial=0) > length:
            count = int(np.argmax(lengths > length))
            error = self._blamed(records, count, too_long_for("pad", lengths[count], length))
        kept = np.minimum(lengths[:count], length).astype(np.int32)
        np.less(self._places, kept[:, None], out=columns[-1][:count])
        for field, column in zip(fields, columns, strict=False):
            column[:count] = 0
            is_safe = _all_fit(column.dtype, field)
            for row, size, document in zip(range(count), kept.tolist(), field, strict=False):
                if is_safe:
                    column[row, :size] = document[:size]
                    continue
                try:
                    conversion.store("", document[:size], column[row, :size])
                except ValueError as problem:
                    count, error = row, self._blamed(records, row, str(problem).strip())
                    break
        return Collated(count, error)

    def _blamed(self, records: Records, row: int, problem: str) -> ReadError:
        step, position = self.upstream.last_step(records.payloads[row]), records.positions[row]
        return unreadable(f"{step.label(position)} {problem}", position)


def filled_row(spec: Spec, fill: Callable[[list[Array]], Collated]) -> Any:
    """The value of one record, for a step that can `fill`."""
    columns = elements.blank(spec, 1)
    _, error = fill(columns)
    return error or jax.tree.unflatten(spec.structure, [column[0] for column in columns])
