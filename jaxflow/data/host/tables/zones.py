"""The time zones that Arrow tables and Parquet files name."""

import base64
import datetime
import zoneinfo


def named(name: str | None) -> datetime.tzinfo | None:
    """The zone with a name such as Europe/Berlin or +02:00. UTC needs none."""
    if not name or name == "UTC":
        return None
    if name[0] in "+-":
        return datetime.datetime.strptime(name, "%z").tzinfo
    return zoneinfo.ZoneInfo(name)


def in_arrow_schema(encoded: bytes) -> dict[str, str | None]:
    """The zone of each column, from a Parquet file's `ARROW:schema`. Parquet itself stores none."""
    import pyarrow

    schema = pyarrow.ipc.read_schema(pyarrow.py_buffer(base64.b64decode(encoded)))
    return {field.name: getattr(field.type, "tz", None) for field in schema}
