"""The posterior that the chains of one data set sample, as arrays."""

from typing import NamedTuple

from clustglmm_jax.models.likelihood import Data
from clustglmm_jax.models.parameters import PriorArrays


class Target(NamedTuple):
    data: Data
    hyper: PriorArrays
    is_sparse: bool  # the prior empties spare components, so the number of clusters is unknown

    @property
    def subject_count(self) -> int:
        """The number of subjects, without padding."""
        return int(self.data.is_present.sum())
