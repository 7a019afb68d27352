"""The time zones that Arrow tables and Parquet files name."""

import base64
import datetime
import struct
import zoneinfo

_TIMESTAMP = 10  # Its number among Arrow's types.


def named(name: str | None) -> datetime.tzinfo | None:
    """The zone with a name such as Europe/Berlin or +02:00. UTC needs none."""
    if not name or name == "UTC":
        return None
    if name[0] in "+-":
        return datetime.datetime.strptime(name, "%z").tzinfo
    return zoneinfo.ZoneInfo(name)


def in_arrow_schema(encoded: bytes) -> dict[str, str]:
    """The zone of each timestamp column, from a Parquet file's `ARROW:schema` metadata.

    Parquet itself stores none. The schema is a FlatBuffers message, laid out as in Arrow's
    Message.fbs and Schema.fbs. It is read here because users of Polars may not have pyarrow.
    """
    data = base64.b64decode(encoded)
    data = data[8:] if data.startswith(b"\xff" * 4) else data[4:]

    def number(code: str, at: int) -> int:
        return struct.unpack_from(f"<{code}", data, at)[0]

    def field(table: int, slot: int) -> int:
        """Where a table holds a field, or 0 if it is absent."""
        slots = table - number("i", table)
        offset = number("H", slots + 4 + 2 * slot) if 4 + 2 * slot < number("H", slots) else 0
        return offset and table + offset

    def follow(at: int) -> int:
        return at + number("I", at)

    def text(at: int) -> str:
        return data[follow(at) + 4 :][: number("I", follow(at))].decode() if at else ""

    schema = follow(field(follow(0), 2))
    vector = follow(field(schema, 1))
    columns = (follow(vector + 4 + 4 * n) for n in range(number("I", vector)))
    return {
        text(field(column, 0)): text(field(follow(field(column, 3)), 1))
        for column in columns
        if number("B", field(column, 2)) == _TIMESTAMP
    }
