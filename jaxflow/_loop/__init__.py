"""A while loop that differentiates in both modes, to any order, with no bound on its steps.

The loop itself is `lax.while_loop`. It counts its steps, and its derivative hands the count to a
primitive (`operation.py`) that replays the body (`repeat.py`) forwards for a tangent, or
backwards from a fixed stack of checkpoints (`schedule.py`) for a cotangent.
"""

from jaxflow._loop.front import loop, users_loop
from jaxflow._loop.schedule import MAX_STEPS

__all__ = ["MAX_STEPS", "loop", "users_loop"]
