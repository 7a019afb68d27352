"""The time zones that Arrow tables and Parquet files name."""

import datetime
import zoneinfo


def named(name: str | None) -> datetime.tzinfo | None:
    """The zone with a name such as Europe/Berlin or +02:00. UTC needs none."""
    if not name or name == "UTC":
        return None
    if name[0] in "+-":
        return datetime.datetime.strptime(name, "%z").tzinfo
    return zoneinfo.ZoneInfo(name)
