"""Assert and CheckNumerics. Python is called back only when one fails."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxflow.control.graph.nodes import is_static, plain
from jaxflow.control.graph.tensorflow.table import Outputs


def check(name: str, summarize: int, reached: Any, condition: Any, *data: Any) -> Outputs:
    """Raises, naming the node and showing `data`, if the condition is false where it is reached."""
    condition, values = plain(condition), [plain(x) for x in data]
    traced = {number: x for number, x in enumerate(values) if not is_static(x)}
    fixed = [x if is_static(x) else None for x in values]

    def report(failed: Any, traced: dict[int, Any]) -> None:
        if failed:
            shown = (_shown(traced.get(n, x), summarize) for n, x in enumerate(fixed))
            raise ValueError(f"Assert {name!r} failed: {' '.join(shown)}")

    if is_static(condition) and condition.all():
        return Outputs(np.True_)
    if is_static(condition) and reached is True and not traced:
        report(True, {})
    failed = reached & ~jnp.all(condition)
    call_back = functools.partial(jax.debug.callback, report, failed, traced)
    jax.lax.cond(_in_any_lane(failed), call_back, lambda: None)
    return Outputs(np.True_)


def check_numerics(name: str, message: str, reached: Any, x: Any) -> Outputs:
    check(name, 1, reached, jnp.isfinite(x).all(), np.array(f"{message}: NaN or infinity", object))
    return Outputs(x)


@jax.custom_batching.custom_vmap
def _in_any_lane(flag: jax.Array) -> jax.Array:
    """One answer for all lanes, since a `cond` on a batched one always runs both branches."""
    return flag


_in_any_lane.def_vmap(lambda _, __, flags: (_in_any_lane(flags.any()), False))


def _shown(value: Any, count: int) -> str:
    entries = np.ravel(value)
    words = [
        x.decode(errors="replace") if isinstance(x, bytes) else str(x)
        for x in entries[: count if count >= 0 else None]
    ]
    return f"[{' '.join(words)}{'...' * (len(words) < len(entries))}]"
