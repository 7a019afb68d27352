"""The gradient of `while_loop`, and `cumprod`."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

import jaxflow as jf
from benchmarks.accelerator import pytorch
from benchmarks.accelerator.comparison import Comparison, Entrant, PyTree, Settings, Unavailable
from benchmarks.timing import Contender

T = TypeVar("T")
Options = dict[str, str] | None
"""For the compiler."""

_INPUTS = 4  # With their results, more than a GPU's cache holds.
_CHECKPOINTS = 64  # As many as jaxflow stores.


def _calls(function: Callable[[T], PyTree], inputs: Sequence[T]) -> Contender:
    """Takes the inputs in turn, and returns the latest result for each.

    A device runs the calls in order, so all are done once those results are ready.
    """

    def take(steps: int) -> dict[int, PyTree]:
        results = {}
        for step in range(steps):
            number = step % len(inputs)
            results[number] = function(inputs[number])
        return results

    return take


def _jitted(
    function: Callable[[PyTree], PyTree], inputs: list[PyTree], options: Options = None
) -> Contender:
    return _calls(jax.jit(function, compiler_options=options), jax.device_put(inputs))


def while_loop_gradient(settings: Settings, own_options: Options = None) -> Comparison:
    """Euler's method on a neural ODE, whose gradient is not sensitive to rounding."""
    rows, width, most_steps = settings.choose((64, 128, 200), (2, 8, 5))
    rng = np.random.default_rng(0)
    weights = rng.standard_normal((width, width), np.float32) / math.sqrt(width)
    problem = {"weights": weights, "start": rng.standard_normal((rows, width), np.float32)}

    def gradients(loop: Callable[..., PyTree], options: Options = None) -> Contender:
        def loss(problem: dict[str, jax.Array], steps: jax.Array) -> jax.Array:
            def advance(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                count, x = carry
                return count + 1, x + 0.01 * jnp.tanh(x @ problem["weights"])

            _, end = loop(lambda carry: carry[0] < steps, advance, (0, problem["start"]))
            return jnp.square(end).mean()

        # The number of steps is an argument, so that neither loop knows it when it is compiled.
        return _jitted(
            lambda arguments: jax.value_and_grad(loss)(*arguments), [(problem, most_steps)], options
        )

    def by_equinox(checkpoints: int | None) -> Entrant:
        def start() -> Contender:
            from equinox.internal import while_loop

            loop = partial(while_loop, kind="checkpointed", max_steps=most_steps)
            return gradients(partial(loop, checkpoints=checkpoints))

        return Entrant(start, needs=("equinox.internal",))

    peers = {"Equinox": by_equinox(None)}
    if most_steps > _CHECKPOINTS:
        peers[f"Equinox, {_CHECKPOINTS} checkpoints"] = by_equinox(_CHECKPOINTS)
    return Comparison(Entrant(partial(gradients, jf.control.while_loop, own_options)), peers)


def _torch_cumprod(inputs: list[np.ndarray], axis: int) -> Contender:
    import torch

    tensors = [torch.from_numpy(x).to(pytorch.device()) for x in inputs]
    return pytorch.synchronized(_calls(partial(torch.cumprod, dim=axis), tensors))


def _cupy_cumprod(inputs: list[np.ndarray], axis: int) -> Contender:
    import cupy

    if jax.default_backend() != "gpu":
        raise Unavailable("it needs a GPU")
    # Given no axis, CuPy uses a faster scan that is only for one dimension.
    cumprod = partial(cupy.cumprod, axis=axis if inputs[0].ndim > 1 else None)
    calls = _calls(cumprod, [cupy.asarray(x) for x in inputs])

    def take(steps: int) -> PyTree:
        results = calls(steps)
        cupy.cuda.runtime.deviceSynchronize()
        return results

    return take


def cumprod(shape: tuple[int, ...], axis: int, settings: Settings) -> Comparison:
    shape = settings.choose(shape, tuple(min(length, 6) for length in shape))
    # The products wander by a factor of about e: they neither overflow nor stay near 1.
    logarithms = np.random.default_rng(0).standard_normal(shape, np.float32)
    factors = np.exp(logarithms / math.sqrt(shape[axis]))
    inputs = [factors.copy() for _ in range(_INPUTS)]
    peers = {
        "`jnp`": Entrant(partial(_jitted, partial(jnp.cumprod, axis=axis), inputs)),
        "PyTorch": Entrant(partial(_torch_cumprod, inputs, axis), pytorch.to_host, ("torch",)),
        "CuPy": Entrant(
            partial(_cupy_cumprod, inputs, axis),
            to_host=partial(jax.tree.map, lambda array: array.get()),
            needs=("cupy",),
        ),
    }
    ours = Entrant(partial(_jitted, partial(jf.control.cumprod, axis=axis), inputs))
    expected = {0: np.cumprod(factors, axis, np.float64)}
    return Comparison(ours, peers, expected=expected, round_seconds=0.03)
