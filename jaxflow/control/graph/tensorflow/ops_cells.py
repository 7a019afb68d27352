"""The fused LSTM and GRU cells."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxflow.control.graph.tensorflow.table import op


class _Lstm(NamedTuple):
    """The gates and states, under TensorFlow's names."""

    i: Any
    cs: Any
    f: Any
    o: Any
    ci: Any
    co: Any
    h: Any


def _lstm_step(
    order: str,
    x: Any,
    cs: Any,
    h: Any,
    *weights: Any,
    forget_bias: float,
    cell_clip: float,
    use_peephole: bool,
) -> _Lstm:
    """`order` is that of the gates among the columns of the weights."""
    w, *peepholes, bias = weights
    gates = dict(zip(order, jnp.split(jnp.hstack([x, h]) @ w + bias[None], 4, 1), strict=True))

    def gate(name: str, cell: Any) -> Any:
        seen = cell * peepholes["ifo".index(name)][None] if use_peephole else 0
        return jax.nn.sigmoid(gates[name] + (forget_bias if name == "f" else 0) + seen)

    i, f, ci = gate("i", cs), gate("f", cs), jnp.tanh(gates["c"])
    cs = ci * i + cs * f
    cs = jnp.clip(cs, -cell_clip, cell_clip) if cell_clip > 0 else cs
    o, co = gate("o", cs), jnp.tanh(cs)
    return _Lstm(i, cs, f, o, ci, co, co * o)


def _lstm_steps(
    order: str, length: Any, xs: Any, cs: Any, h: Any, *weights: Any, **options: Any
) -> _Lstm:
    """Results are zero from `length` on, where the inputs may hold anything."""

    def step(state: Any, inputs: Any) -> Any:
        is_due, x = inputs
        new = _lstm_step(order, jnp.where(is_due, x, 0), *state, *weights, **options)
        new = jax.tree.map(lambda value: jnp.where(is_due, value, 0), new)
        return (new.cs, new.h), new

    return jax.lax.scan(step, (cs, h), (jnp.arange(len(xs), dtype=length.dtype) < length, xs))[1]


def _with_defaults(function: Any, order: str) -> Any:
    def call(
        *inputs: Any, forget_bias: float = 1, cell_clip: float = 3, use_peephole: bool = False
    ) -> _Lstm:
        return function(
            order, *inputs, forget_bias=forget_bias, cell_clip=cell_clip, use_peephole=use_peephole
        )

    return call


op("LSTMBlockCell")(_with_defaults(_lstm_step, "icfo"))
op("BlockLSTM")(_with_defaults(_lstm_steps, "icfo"))
op("BlockLSTMV2")(
    functools.partial(_with_defaults(_lstm_steps, "ifco"), forget_bias=0, cell_clip=0)
)


class _Gru(NamedTuple):
    r: Any
    u: Any
    c: Any
    h: Any


@op("GRUBlockCell")
def _gru_step(x: Any, h: Any, w_ru: Any, w_c: Any, b_ru: Any, b_c: Any) -> _Gru:
    r, u = jnp.split(jax.nn.sigmoid(jnp.hstack([x, h]) @ w_ru + b_ru[None]), 2, 1)
    c = jnp.tanh(jnp.hstack([x, h * r]) @ w_c + b_c[None])
    return _Gru(r, u, c, u * (h - c) + c)
