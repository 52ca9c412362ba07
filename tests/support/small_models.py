"""Small mixtures with fixed priors, and conversion between the oracle's and sampler's arrays."""

from dataclasses import replace

import jax
import numpy as np
import pandas as pd

import clustglmm_jax as cg
from clustglmm_jax.design.design import Design
from clustglmm_jax.design.layout import build_layout
from clustglmm_jax.design.variables import from_data_scale, list_variables, to_data_scale
from clustglmm_jax.inference import surrogate
from clustglmm_jax.inference.initial_state import initialize_chain
from clustglmm_jax.models.parameters import Draws, constrain, unconstrain
from clustglmm_jax.models.state import update_evaluation
from tests.support.oracle import Oracle, simulate_visits

OUTCOMES = {
    "normal": cg.Outcome("gaussian", cluster="x", fixed="w", random="x"),
    "count": cg.Outcome("poisson", cluster="x", offset="exposure"),
    "binary": cg.Outcome("bernoulli", fixed="w"),
    "grade": cg.Outcome("ordinal", cluster="x", fixed="w", levels=range(4)),
    "kind": cg.Outcome("categorical", cluster="x", levels=range(3), random_by_level=False),
    "choice": cg.Outcome("categorical", fixed="w", levels=range(3)),
    "spread": cg.Outcome("negative_binomial", cluster="x", offset="exposure"),
    "successes": cg.Outcome("binomial", trials="trials", random="0"),
    "jumpy": cg.Outcome("gaussian", cluster="x", subject_variance=True),
}
SLOPED_GRADE = cg.Outcome("ordinal", cluster="x", fixed="w", random="x", levels=range(4))
_COEFFICIENT_SDS = {
    f"{outcome.family}_{kind}_sd": sd
    for outcome in OUTCOMES.values()
    for kind, sd in (("cluster", 0.7), ("fixed", 0.5))
}
_COMMON_PRIOR_OPTIONS = _COEFFICIENT_SDS | {
    "precision_shape": 4,
    "cutpoint_gap_log_sd": 0.7,
    "dispersion_log_sd": 0.8,
    "nu_log_sd": 0.7,
    "covariance_df": 5,
    "covariance_scale_df": 5,
    "e0_shape": 6,
    "e0_rate": 6,
}
PRIORS = {
    "default": cg.Priors(
        **_COMMON_PRIOR_OPTIONS, precision_rate_shape=6, precision_rate_rate=2, covariance_scale=0.4
    ),
    "clustglmm": cg.Priors.clustglmm(
        **_COMMON_PRIOR_OPTIONS, cutpoint_concentration=3, precision_rate=3, covariance_scale=0.25
    ),
}


def build_small_oracle(names, varying, priors="default", subject_count=8):
    model = cg.Model(
        {name: (OUTCOMES | {"sloped_grade": SLOPED_GRADE})[name] for name in names},
        subject="id",
        clusters=3,
        varying=varying,
        priors=PRIORS[priors],
        standardize=False,
    )
    return Oracle(model, simulate_visits(subject_count, 3))


def _set_equal_frequencies(regression):
    """Do what `Design.learn` does for an ordinal outcome with ``standardize=False``."""
    if regression.support != "ordered":
        return regression
    return replace(
        regression, level_frequencies=(1 / regression.level_count,) * regression.level_count
    )


class SamplerAdapter:
    """Converts between an oracle's samples and sampler states. The first axis is the replicate."""

    def __init__(self, oracle):
        self.oracle, model = oracle, oracle.model
        self.design = Design.learn_unscaled(
            model.outcomes,
            oracle.frame,
            subject="id",
            varying=frozenset(model.varying),
            observed_only=False,
        )
        if model.priors.cutpoint_concentration is None:
            regressions = tuple(map(_set_equal_frequencies, self.design.regressions))
            self.design = replace(self.design, regressions=regressions)
        self.structure = self.design.build_structure(model.clusters)
        self.hyper = self.design.build_hyperparameters(model.priors, sparse=False)
        self.subject_count = oracle.ids.max() + 1

    def draw_incomplete_outcomes(self, rng, sample):
        """Draw outcomes, and set every seventh value to NaN."""
        rows = np.arange(len(self.oracle.frame))
        return {
            name: np.where((rows + k) % 7 == 0, np.nan, values)
            for k, (name, values) in enumerate(self.oracle.draw_outcomes(rng, sample).items())
        }

    def build_data(self, outcomes):
        """Lay out all replicates as one data set and split it. Each gets one padding subject."""
        replicate_count = len(next(iter(outcomes.values())))
        frame = self.oracle.frame.iloc[np.tile(np.arange(len(self.oracle.frame)), replicate_count)]
        ids = np.add.outer(np.arange(replicate_count) * self.subject_count, self.oracle.ids).ravel()
        frame = frame.assign(id=ids, **{name: y.ravel() for name, y in outcomes.items()})
        data = build_layout(self.design, pd.DataFrame(frame), self.structure.component_count).data
        assert data.chunk_subject_indices.size == 0
        assert not data.counts[:, -1].any()
        subject_indices = np.insert(
            np.arange(replicate_count * self.subject_count).reshape(replicate_count, -1),
            self.subject_count,
            -1,
            axis=1,
        )
        replicates = jax.tree.map(
            lambda x: np.moveaxis(x[..., subject_indices], -2, 0),
            data._replace(chunk_subject_indices=None),
        )
        return replicates._replace(chunk_subject_indices=np.zeros((replicate_count, 0), int))

    def build_template_chain(self, data):
        """Return a chain that is independent of the sample, with a metric for the HMC move."""
        chain = initialize_chain(jax.tree.map(lambda x: x[0], data), self.hyper, sparse=False)
        parameters = chain.state.parameters
        state = chain.state._replace(
            parameters=parameters._replace(coefficients=0 * parameters.coefficients),
            effects=0 * chain.state.effects,
        )
        hmc_parameters = chain.tuning.hmc
        hmc_parameters = hmc_parameters._replace(basis=0.3 * np.eye(len(hmc_parameters.basis)))
        return chain._replace(state=state).replace_tuning(
            step_sizes=0.3 * chain.tuning.step_sizes,
            accept_if_improved=False,
            has_fixed_labels=False,
            hmc=hmc_parameters,
        )

    def prepare_sweep(self, template, data, state):
        """Return one replicate's tuning, which depends only on `data`, and its evaluated state."""
        expansion, _ = surrogate.update_expansion(
            data, template.tuning.surrogate, template.state, 1.0
        )
        return template.tuning._replace(surrogate=expansion), update_evaluation(data, state)

    def to_state(self, template, sample):
        replicate_count, effect_count = len(sample["e0"]), self.structure.effect_count
        names = [
            variable.name for variable in list_variables(self.design) if variable.name in sample
        ]
        replicates = [
            from_data_scale(self.design, {name: sample[name][k] for name in names})
            for k in range(replicate_count)
        ]
        draws = Draws(*map(np.array, zip(*replicates, strict=True)))
        parameters = template.state.parameters._replace(
            log_weights=np.log(draws.weights),
            e0=sample["e0"],
            coefficients=unconstrain(self.structure, draws.coefficients),
            precision=draws.precision,
            precision_rate=sample["rate"],
            random_precision=draws.random_precision,
            random_scale=sample["scale"].reshape(
                replicate_count,
                self.structure.count_copies("covariance_scale"),
                effect_count,
                effect_count,
            ),
        )
        return template.state._replace(
            parameters=parameters,
            labels=np.pad(sample["labels"], ((0, 0), (0, 1))).astype(np.int32),
            effects=np.pad(sample["effects"].mT, ((0, 0), (0, 0), (0, 1))),
            evaluation=jax.tree.map(
                lambda x: x[None].repeat(replicate_count, 0), template.state.evaluation
            ),
        )

    def to_sample(self, state):
        state = jax.tree.map(np.asarray, state)
        parameters, varying = state.parameters, self.oracle.model.varying
        draws = Draws(
            np.exp(parameters.log_weights),
            np.asarray(constrain(self.structure, parameters.coefficients)),
            parameters.precision,
            parameters.random_precision,
        )
        scale = parameters.random_scale
        values = to_data_scale(self.design, draws)
        return {
            name: x for name, x in values.items() if name not in ("random_sd", "random_corr")
        } | {
            "e0": parameters.e0,
            "rate": parameters.precision_rate,
            "scale": scale if "covariance_scale" in varying else scale[:, 0],
            "labels": state.labels[:, :-1],
            "effects": state.effects[..., :-1].mT,
        }
