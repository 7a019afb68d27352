"""Lanes or devices that take different numbers of steps, replayed in one loop.

One that has finished must still run the body. Its own carry could give NaN there, which no mask
keeps out of a shared weight's gradient, or send an inner loop round for ever. So it runs on its
first carry instead, which the body has really met; or, if it took no step, on another's.
"""

from collections.abc import Collection
from typing import Any

import jax
import jax.numpy as jnp

from jaxflow._elementwise import only, select
from jaxflow._loop.body import Arguments, Body, LeavesByIndex, pick, put
from jaxflow._tracing import varying_axes


def idling(body: Body, size: int) -> Body:
    """A body that changes nothing once its count is used up. It takes `idling_arguments`."""

    def step(arguments: Arguments) -> LeavesByIndex:
        taken, count, *stand_ins = arguments[size:]
        live = taken < count
        inputs = {
            index: select(live, arguments[index], stand_in)
            for index, stand_in in zip(body.carried, stand_ins, strict=True)
        }
        results = body.step(put(arguments[:size], inputs))
        return {size: taken + 1, **{i: select(live, x, arguments[i]) for i, x in results.items()}}

    return Body(step, (*body.carried, size))


def idling_arguments(
    body: Body, count: jax.Array, longest: jax.Array, arguments: Arguments, borrowed: LeavesByIndex
) -> list[jax.Array]:
    safe = put(arguments, borrowed)
    stand_ins = jax.lax.stop_gradient([safe[index] for index in body.carried])
    return [*put(safe, pick(arguments, body.carried)), jnp.zeros_like(longest), count, *stand_ins]


def borrow_lanes(count: jax.Array, arguments: Arguments, batched: Collection[int]) -> LeavesByIndex:
    """The batched arguments, with the longest lane's values in the lanes that take no step."""
    lanes = jnp.zeros_like(count) + jnp.arange(count.shape[0], dtype=count.dtype)  # sharded alike
    lender = lanes == jax.lax.argmax(count, 0, count.dtype)
    return {
        index: select(count > 0, value, only(lender, value, lambda x: x.sum(0, x.dtype)))
        for index, value in pick(arguments, batched).items()
    }


def borrow_devices(count: jax.Array, arguments: Arguments, axes: tuple[Any, ...]) -> LeavesByIndex:
    """Like `borrow_lanes`, between the devices along `shard_map` axes."""
    rank = jnp.where(count > 0, jax.lax.axis_index(axes), -1)
    lender = jax.lax.axis_index(axes) == jax.lax.pmax(rank, axes)
    return {
        index: select(count > 0, value, only(lender, value, lambda x: jax.lax.psum(x, axes)))
        for index, value in enumerate(arguments)
        if varying_axes(count) <= varying_axes(value)
    }
