"""The raw output of a set of chains, as plain arrays."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax
import numpy as np
from jaxtyping import Bool, Shaped

from clustglmm_jax._validation import check_memory
from clustglmm_jax.inference.chain import Chain
from clustglmm_jax.inference.gibbs import StepInfo
from clustglmm_jax.models.likelihood import Data
from clustglmm_jax.models.parameters import Draws

KEEP_OPTIONS = ("labels", "random_effects", "probabilities")
SAMPLERS = ("gibbs", "hmc-gibbs")
MAX_WARMUP = 10**6
MAX_SWEEPS = 10**8  # of one chain, after warm-up
_MAX_SNAPSHOT_BYTES = 2**27


class Settings(NamedTuple):
    chains: int
    warmup: int
    thin: int
    seed: int
    keep: tuple[str, ...]
    shared_start: bool  # the user started all chains from one point
    sampler: str  # one of `SAMPLERS`, or "numpyro" for draws from a user's own run
    coupled: bool = False  # the user's larger model changed the mixture's likelihood


class Snapshots(NamedTuple):
    """A quantity of every subject, at the last of every `stride` draws."""

    values: Shaped[np.ndarray, "chain snapshot ... subject"]
    stride: int

    def append_values(self, arrays: Sequence[np.ndarray], stride: int) -> Self:
        """Append snapshots that were taken at `stride`, a multiple of the current one."""
        kept = thin_draws(self.values, stride // self.stride)
        return type(self)(np.concatenate([kept, *arrays], axis=1), stride)

    def apply_thinning(self, factor: int) -> Self:
        """Return the snapshots that remain when `factor`, a power of two, thins the draws."""
        stride = max(self.stride, factor)
        return self.append_values([], stride)._replace(stride=stride // factor)


class RunInfo(NamedTuple):
    """How the chains were started, and why they stopped."""

    start_count: int = 0  # the searches whose modes were compared; 0 if none were
    negligible_count: int = 0  # of those, the ones that ended in a mode of negligible evidence
    timed_out: bool = False
    # Of draws from a user's own NumPyro run:
    required_links: Sequence[str] = ()  # "logits" and "offsets['y']", which new data would need
    has_fixed_labels: bool = False  # the larger model gives the components their meaning
    problems: Sequence[str] = ()  # warnings that the stored draws do not show


class Run(NamedTuple):
    """Chains after warm-up, and their draws on axes (chain, draw)."""

    settings: Settings
    chains: tuple[Chain, ...]
    records: StepInfo
    labels: Snapshots
    effects: Snapshots
    info: RunInfo = RunInfo()

    @property
    def draw_count(self) -> int:
        return self.records.sizes.shape[1]

    @property
    def draws(self) -> Draws:
        parameters = self.records.parameters
        arrays = parameters.coefficients, parameters.precision, parameters.random_precision
        return Draws(np.exp(parameters.log_weights), *arrays)

    @property
    def is_finite(self) -> Bool[np.ndarray, "chain draw"]:
        """Whether all parameters of the filled components are finite."""
        is_empty, is_finite = (
            self.records.sizes == 0,
            np.isfinite(self.records.approximate_log_likelihood),
        )
        for values in self.draws:
            by_component = np.isfinite(values).all(tuple(range(3, values.ndim)))
            is_finite &= (by_component | is_empty).all(2)
        return is_finite

    def apply_thinning(self, factor: int) -> Self:
        """Multiply `thin` by `factor`, a power of two that divides the number of draws."""
        return type(self)(
            self.settings._replace(thin=self.settings.thin * factor),
            self.chains,
            jax.tree.map(lambda x: thin_draws(x, factor).copy(), self.records),
            self.labels.apply_thinning(factor),
            self.effects.apply_thinning(factor),
            self.info,
        )


def thin_draws(x: Shaped[np.ndarray, "chain draw ..."], step: int, start: int = 0) -> np.ndarray:
    """Return the last of every `step` draws, when `start` draws came before these."""
    return x[:, (step - 1 - start) % step :: step]


def compute_strides(data: Data, settings: Settings, draw_count: int) -> tuple[int, int]:
    """Return the strides of the snapshots of labels and of effects in a run of this length.

    Unless the user keeps them all, memory bounds their number. Strides are powers of two, so a
    longer run needs a subset of a shorter one's snapshots.
    """

    def compute_stride(bytes_per_subject: int, max_count: int) -> int:
        size = max(bytes_per_subject * data.counts.shape[1] * settings.chains, 1)
        count = max(8, min(max_count, _MAX_SNAPSHOT_BYTES // size))
        return 1 << ((draw_count - 1) // count).bit_length()

    effect_bytes = 8 * max(data.structure.effect_count, 1)
    return (
        1 if "labels" in settings.keep else compute_stride(1, 4096),
        1 if "random_effects" in settings.keep else compute_stride(effect_bytes, 256),
    )


def count_bytes_per_draw(data: Data, settings: Settings) -> int:
    """Return the memory that one more draw of every chain takes."""
    structure = data.structure
    effect_count, component_count = structure.effect_count, structure.component_count
    size = component_count * (structure.size + 8)
    size += 4 * structure.count_copies("covariance") * effect_count**2
    by_subject = {"labels": 1, "random_effects": effect_count, "probabilities": component_count}
    size += data.counts.shape[1] * sum(by_subject[name] for name in settings.keep)
    return 8 * size * settings.chains


def check_run_size(data: Data, settings: Settings, draws: int) -> None:
    """Raise if the draws exceed the memory limit, or the sweeps `MAX_WARMUP` or `MAX_SWEEPS`."""
    check_memory(
        draws * count_bytes_per_draw(data, settings),
        f"{settings.chains} chains of {draws} draws",
        "Lower draws=, with thin= for as long a run"
        + (f", or leave out keep={settings.keep}." if settings.keep else "."),
    )
    if settings.warmup > MAX_WARMUP:
        raise ValueError(
            f"warmup={settings.warmup} exceeds the limit of {MAX_WARMUP:,} sweeps. Lower it."
        )
    if draws * settings.thin > MAX_SWEEPS:
        raise ValueError(
            f"{draws} draws with thin={settings.thin} exceed the limit of {MAX_SWEEPS:,} sweeps "
            "for each chain. Lower thin= or draws=."
        )
