"""Rewrites Paddle's own programs, of version 2 or 3, and moves weights by their `state_dict` keys.

main, startup = halfpass.paddle.rewrite(main, startup, dtype="fp16")
executor.run(startup)
weights = halfpass.paddle.from_state_dict(main, "model.pdparams", halfpass.paddle.keys_of(net))
halfpass.paddle.set_weights(main, weights)
(loss,) = executor.run(main, batch, [halfpass.paddle.describe(main).loss])
"""

from ._keys import keys_of
from ._programs import Description, describe, load, rewrite
from ._weights import from_state_dict, set_weights, to_state_dict

__all__ = [
    "Description",
    "describe",
    "from_state_dict",
    "keys_of",
    "load",
    "rewrite",
    "set_weights",
    "to_state_dict",
]
