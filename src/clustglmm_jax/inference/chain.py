"""The complete state of one Markov chain."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Int, UInt32

from clustglmm_jax._jax.linalg import AnyArray
from clustglmm_jax.inference.tuning import Tuning
from clustglmm_jax.models.state import State


class Chain(NamedTuple):
    """Everything needed to resume sampling."""

    key: UInt32[AnyArray, " 2"]
    sweep_count: Int[AnyArray, ""]  # since initialization
    state: State
    tuning: Tuning

    def replace_tuning(self, **changes: object) -> "Chain":
        return self._replace(tuning=self.tuning._replace(**changes))  # type: ignore[arg-type]


def draw_keys(chain_count: int, *seed: int) -> UInt32[np.ndarray, "chain 2"]:
    return np.random.default_rng(seed).integers(2**32, size=(chain_count, 2), dtype=np.uint32)
