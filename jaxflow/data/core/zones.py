"""Converts between instants and local times, both in microseconds, for any `tzinfo`."""

import datetime

import numpy as np

from jaxflow.data.core.spec import Array

SECOND, DAY = 10**6, 86_400 * 10**6
MICROSECOND = datetime.timedelta(microseconds=1)
EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)
_PYTHONS_RANGE = -719_160 * DAY, 2_932_894 * DAY  # just inside the years 1 to 9999


def offsets(instants: Array, zone: datetime.tzinfo) -> Array:
    """How far the clock is ahead of UTC. The zone is asked once a day, but on days it changes."""

    def asked(times: Array) -> Array:
        moments = (EPOCH + x * MICROSECOND for x in np.clip(times, *_PYTHONS_RANGE).tolist())
        found = ((x.astimezone(zone).utcoffset() or 0 * MICROSECOND) for x in moments)
        return np.array([offset // MICROSECOND for offset in found], np.int64)

    days, places = distinct(instants // DAY)
    at_start = asked(days * DAY)
    result, changes = at_start[places], at_start != asked((days + 1) * DAY)
    rows = np.flatnonzero(changes[places])
    times, places = np.unique(instants[rows], return_inverse=True)
    result[rows] = asked(times)[places]
    return result


def instants(local: Array, zone: datetime.tzinfo) -> Array:
    """A time that the clock showed twice is the first. One that it skipped is after the change."""
    before, after = (local - offsets(local + shift, zone) for shift in (-DAY, DAY))
    near = np.flatnonzero(before != after)
    fits, fits_after = (x[near] + offsets(x[near], zone) == local[near] for x in (before, after))
    before[near] = np.where(fits_after & ~fits, after[near], before[near])
    return before


def distinct(days: Array) -> tuple[Array, Array]:
    """Values that include all of these, and the place of each among them, mostly with no sort."""
    if len(days) and (span := int(days.max() - (first := days.min())) + 1) <= len(days):
        return first + np.arange(span), days - first
    return np.unique(days, return_inverse=True)
