"""The name of every array of a run in a saved file.

Each schema is an instance of the sampler's own container with a name at every leaf. The names are
released: renaming a field changes only its keyword here, and adding one needs a migration.
"""

from collections.abc import Mapping
from typing import Any, TypeVar

import jax
import numpy as np

from clustglmm_jax.inference.chain import Chain
from clustglmm_jax.inference.gibbs import StepInfo
from clustglmm_jax.inference.run import Snapshots
from clustglmm_jax.inference.tuning import HMCParameters, ModeApproximations, Surrogate, Tuning
from clustglmm_jax.models.likelihood import Evaluation
from clustglmm_jax.models.parameters import Parameters
from clustglmm_jax.models.state import State

Container = TypeVar("Container")


def _build_parameter_schema(prefix: str) -> Parameters:
    return Parameters(
        log_weights=f"{prefix}-log_weights",
        e0=f"{prefix}-e0",
        coefficients=f"{prefix}-coefficients",
        precision=f"{prefix}-precision",
        precision_rate=f"{prefix}-precision_rate",
        random_precision=f"{prefix}-random_precision",
        random_scale=f"{prefix}-random_scale",
    )


_CHAIN = Chain(
    key="key",  # type: ignore[arg-type]
    sweep_count="sweeps",  # type: ignore[arg-type]
    state=State(
        parameters=_build_parameter_schema("state-parameters"),
        labels="state-labels",
        effects="state-effects",
        evaluation=Evaluation(
            unnormalized_log_prob="state-evaluation-kernel", score="state-evaluation-score"
        ),
    ),
    tuning=Tuning(
        surrogate=Surrogate(
            constant="tuning-surrogate-constant",
            linear="tuning-surrogate-linear",
            curvature="tuning-surrogate-curvature",
            center="tuning-surrogate-centre",
            gaps="tuning-surrogate-gaps",
        ),
        step_sizes="tuning-steps",
        accept_if_improved="tuning-climbing",
        has_fixed_labels="tuning-hold_labels",
        hmc=HMCParameters(
            basis="tuning-leaps-basis",
            step_size="tuning-leaps-size",
            step_count="tuning-leaps-count",
        ),
    ),
)
_CHAIN_WITH_JUMPS = _CHAIN.replace_tuning(
    hmc=_CHAIN.tuning.hmc._replace(
        modes=ModeApproximations(
            means="modes-means", roots="modes-roots", inverse_roots="modes-inverse_roots"
        )
    )
)
RECORDS = StepInfo(
    parameters=_build_parameter_schema("parameters"),
    sizes="sizes",
    approximate_log_likelihood="approximate_fit",
    subjects_accepted="subjects_accepted",
    collapsed_accepted="collapsed_accepted",
    stages_accepted="stages_accepted",
    e0_accepted="e0_accepted",
    nuts="nuts",
)
SNAPSHOTS = Snapshots(values="values", stride="stride")  # type: ignore[arg-type]


def get_chain_schema(*, has_jumps: bool) -> Chain:
    return _CHAIN_WITH_JUMPS if has_jumps else _CHAIN


def name_arrays(schema: Container, container: Container) -> dict[str, np.ndarray]:
    """Return the leaves of `container` under their names in `schema`."""
    arrays = map(np.asarray, jax.tree.leaves(container))
    return dict(zip(jax.tree.leaves(schema), arrays, strict=True))


def build_container(schema: Container, arrays: Mapping[str, Any]) -> Container:
    """Invert `name_arrays`."""
    return jax.tree.map(arrays.__getitem__, schema)
