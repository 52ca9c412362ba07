"""An independent SciPy implementation of the mixture, vectorized over replicates.

A *sample* is a dict of arrays with the replicates on the first axis: the posterior's variables,
`e0`, `rate` (of each τ), `scale` (Q⁻¹), `labels` and `effects`. Formulas may be "0", "1", "x" and,
in `fixed`, "w".
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special, stats

import clustglmm_jax as cg


def simulate_visits(subject_count, rows_per_subject, seed=0):
    rng, ids = np.random.default_rng(seed), np.repeat(np.arange(subject_count), rows_per_subject)
    columns = {
        "x": rng.uniform(-1, 1, len(ids)),
        "w": rng.normal(size=subject_count)[ids],
        "exposure": rng.normal(0, 0.3, len(ids)),
        "trials": rng.integers(1, 6, len(ids)),
    }
    return pd.DataFrame({"id": ids, **columns})


def draw_wishart(rng, df, rate):
    """`df` must be an integer."""
    normal = rng.normal(size=(*rate.shape[:-1], int(df)))
    factor = np.linalg.cholesky(np.linalg.inv(rate)) @ normal
    return factor @ factor.mT


def compute_wishart_log_density(x, df, rate):
    dimension, log_det = x.shape[-1], lambda matrix: np.linalg.slogdet(matrix)[1]
    return (df * log_det(rate) + (df - dimension - 1) * log_det(x) - (rate * x).sum((-1, -2))) / 2


def sum_by_replicate(x):
    return x.reshape(len(x), -1).sum(1)


@dataclass(frozen=True)
class Oracle:
    model: cg.Model
    frame: pd.DataFrame

    @property
    def ids(self):
        return self.frame["id"].to_numpy()

    @property
    def component_count(self):
        return self.model.clusters or self.model.max_clusters

    @property
    def effect_count(self):
        return sum(self._count_effects_by_outcome())

    def draw_prior(self, rng, replicate_count):
        """Draw everything except the outcomes from the prior."""
        priors, dimension = self.model.priors, self.effect_count
        e0 = rng.gamma(priors.e0_shape, 1 / priors.e0_rate, replicate_count)
        weights = rng.gamma(e0[:, None], size=(replicate_count, self.component_count)) + 1e-300
        sample = {"e0": e0, "weights": weights / weights.sum(1, keepdims=True)}
        sample["rate"] = np.full(
            (replicate_count, len(self.model.outcomes)), priors.precision_rate or 0.0
        )
        if priors.precision_rate is None:
            sample["rate"] = self._build_rate_prior().rvs(sample["rate"].shape, rng)
        for name, shape, distribution in self._iterate_elementwise_priors(sample):
            values = distribution.rvs((replicate_count, *shape), rng)
            sample[name] = values**-0.5 if name.startswith("sigma") else values
        for name, outcome in self._list_ordinal_outcomes():
            if priors.cutpoint_concentration is None:
                weights, center, gap = self._build_cutpoint_prior(outcome)
                shape = replicate_count, *self._get_cluster_shape("cutpoints")
                steps = np.insert(gap.rvs((*shape, len(weights) - 1), rng), 0, 0, -1).cumsum(-1)
                sample[f"cutpoints_{name}"] = (
                    steps + (center.rvs(shape, rng) - steps @ weights)[..., None]
                )
                continue
            probabilities = rng.dirichlet(
                [priors.cutpoint_concentration] * len(outcome.levels),
                (replicate_count, *self._get_cluster_shape("cutpoints")),
            )
            sample[f"cutpoints_{name}"] = special.logit(probabilities.cumsum(-1)[..., :-1])

        shape = (replicate_count, *self._get_cluster_shape("covariance_scale"), dimension)
        if priors.diagonal_scale:
            sample["scale"] = self._build_scale_prior().rvs(shape, rng)[..., None] * np.eye(
                dimension
            )
        else:
            rate = np.broadcast_to(np.eye(dimension) / priors.covariance_scale, (*shape, dimension))
            sample["scale"] = draw_wishart(rng, priors.covariance_scale_df + dimension, rate)
        precision = draw_wishart(
            rng, priors.covariance_df + dimension, self._broadcast_scale(sample)
        )
        sample["random_cov"] = np.linalg.inv(precision)
        return sample | self.draw_subjects(rng, sample)

    def draw_subjects(self, rng, sample):
        shape = len(sample["weights"]), self.ids.max() + 1
        labels = (rng.random((*shape, 1)) > sample["weights"].cumsum(1)[:, None, :-1]).sum(2)
        cholesky_factor = np.linalg.cholesky(
            self._select_by_label(sample["random_cov"], "covariance", labels)
        )
        return {
            "labels": labels,
            "effects": np.matvec(cholesky_factor, rng.normal(size=(*shape, self.effect_count))),
        }

    def draw_outcomes(self, rng, sample):
        outcomes = {}
        for name, outcome, distribution in self._iterate_outcome_distributions(sample):
            if outcome.levels:
                outcomes[name] = (
                    rng.random((*distribution.shape[:2], 1)) > distribution.cumsum(2)[..., :-1]
                ).sum(2)
                continue
            outcomes[name] = distribution.rvs(random_state=rng).reshape(-1, len(self.ids))
            if outcome.subject_variance:
                nu = self._select_by_label(sample[f"nu_{name}"], "sigma", sample["labels"])
                scale_factor = np.sqrt(nu / rng.chisquare(nu))[:, self.ids]
                outcomes[name] = distribution.mean() + scale_factor * (
                    outcomes[name] - distribution.mean()
                )
        return outcomes

    def log_likelihood(self, sample, outcomes):
        """Return it by subject, given labels and effects. NaN is a missing value."""
        subject_indicators, result = np.eye(self.ids.max() + 1)[self.ids], 0
        for name, outcome, distribution in self._iterate_outcome_distributions(sample):
            y = np.asarray(outcomes[name], float)
            is_observed, y = ~np.isnan(y), np.nan_to_num(y)
            if outcome.subject_variance:
                nu, row_counts = (
                    self._select_by_label(sample[f"nu_{name}"], "sigma", sample["labels"]),
                    is_observed @ subject_indicators,
                )
                squares = (
                    is_observed * ((y - distribution.mean()) / distribution.std()) ** 2
                ) @ subject_indicators
                result += special.gammaln((nu + row_counts) / 2) - special.gammaln(nu / 2)
                result -= row_counts / 2 * np.log(nu * np.pi) + (nu + row_counts) / 2 * np.log1p(
                    squares / nu
                )
                terms = -np.log(distribution.std())
            elif outcome.levels:
                terms = np.log((distribution * np.eye(distribution.shape[2])[y.astype(int)]).sum(2))
            else:
                terms = (
                    distribution.logpdf(y)
                    if outcome.family == "gaussian"
                    else distribution.logpmf(y)
                )
            result += np.where(is_observed, terms, 0) @ subject_indicators
        return result

    def subject_log_prior(self, sample):
        covariance = self._select_by_label(sample["random_cov"], "covariance", sample["labels"])
        squares = np.vecdot(
            sample["effects"], np.matvec(np.linalg.inv(covariance), sample["effects"])
        )
        normal = -(squares + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2
        return normal + np.log(np.take_along_axis(sample["weights"], sample["labels"], 1))

    def log_prior(self, sample):
        """Return the density with respect to τ, Σ⁻¹ and the other parameters, up to a constant."""
        priors, dimension, e0 = self.model.priors, self.effect_count, sample["e0"]
        result = stats.gamma.logpdf(e0, priors.e0_shape, scale=1 / priors.e0_rate)
        result += special.gammaln(
            self.component_count * e0
        ) - self.component_count * special.gammaln(e0)
        result += (e0 - 1) * np.log(sample["weights"]).sum(1)
        if priors.precision_rate is None:
            result += sum_by_replicate(self._build_rate_prior().logpdf(sample["rate"]))
        for name, _, distribution in self._iterate_elementwise_priors(sample):
            result += sum_by_replicate(
                distribution.logpdf(sample[name] ** (-2 if name.startswith("sigma") else 1))
            )
        for name, outcome in self._list_ordinal_outcomes():
            cutpoints = sample[f"cutpoints_{name}"]
            if priors.cutpoint_concentration is None:
                weights, center, gap = self._build_cutpoint_prior(outcome)
                result += sum_by_replicate(center.logpdf(cutpoints @ weights))
                result += sum_by_replicate(gap.logpdf(np.diff(cutpoints)))
                continue
            probabilities = np.diff(special.expit(cutpoints), prepend=0, append=1)
            result += (priors.cutpoint_concentration - 1) * sum_by_replicate(np.log(probabilities))
            result += sum_by_replicate(stats.logistic.logpdf(cutpoints))
        if priors.diagonal_scale:
            result += sum_by_replicate(
                self._build_scale_prior().logpdf(np.diagonal(sample["scale"], 0, -1, -2))
            )
        else:
            rate = np.eye(dimension) / priors.covariance_scale
            result += sum_by_replicate(
                compute_wishart_log_density(
                    sample["scale"], priors.covariance_scale_df + dimension, rate
                )
            )
        precision, rate = np.linalg.inv(sample["random_cov"]), self._broadcast_scale(sample)
        return result + sum_by_replicate(
            compute_wishart_log_density(precision, priors.covariance_df + dimension, rate)
        )

    def log_joint(self, sample, outcomes):
        subject_terms = self.subject_log_prior(sample) + self.log_likelihood(sample, outcomes)
        return self.log_prior(sample) + subject_terms.sum(1)

    def _get_cluster_shape(self, parameter):
        return (self.component_count,) * (parameter in self.model.varying)

    def _select_by_label(self, x, parameter, labels):
        """Index `x` by `labels`, or repeat it if the clusters share `parameter`."""
        if parameter is None or parameter in self.model.varying:
            return x[np.arange(len(x))[:, None], labels]
        return x[:, None].repeat(labels.shape[1], 1)

    def _build_design_matrix(self, formula):
        ones, x, w = np.ones(len(self.frame)), self.frame["x"], self.frame["w"]
        columns = {"0": [], "1": [ones], "x": [ones, x], "w": [w]}[formula]
        return np.reshape(columns, (len(columns), len(ones))).T

    def _build_coefficient_matrices(self, outcome):
        fixed = self._build_design_matrix("w" if outcome.fixed == "w" else "0")
        return self._build_design_matrix(outcome.cluster)[
            :, int(outcome.family == "ordinal") :
        ], fixed

    def _count_effects_by_outcome(self):
        return [
            self._build_design_matrix(o.random).shape[1]
            * (len(o.levels) - 1 if o.random_by_level else 1)
            for o in self.model.outcomes.values()
        ]

    def _list_ordinal_outcomes(self):
        return [
            (k, outcome)
            for k, outcome in self.model.outcomes.items()
            if outcome.family == "ordinal"
        ]

    def _build_cutpoint_prior(self, outcome):
        """Return the weights of the cutpoints' mean, its distribution, and that of the gaps."""
        priors, kind = (
            self.model.priors,
            "cluster" if self._get_cluster_shape("cutpoints") else "fixed",
        )
        cutpoints = special.logit(np.arange(1, len(outcome.levels)) / len(outcome.levels))
        weights, gaps = stats.logistic.pdf(cutpoints) ** 2, np.diff(cutpoints)
        center = stats.norm(0, getattr(priors, f"ordinal_{kind}_sd"))
        gap = stats.lognorm(priors.cutpoint_gap_log_sd / np.sqrt(1 + gaps), scale=gaps)
        return weights / weights.sum(), center, gap

    def _build_rate_prior(self):
        priors = self.model.priors
        return stats.gamma(priors.precision_rate_shape, scale=1 / priors.precision_rate_rate)

    def _build_scale_prior(self):
        priors = self.model.priors
        return stats.chi2(priors.covariance_scale_df, scale=priors.covariance_scale)

    def _broadcast_scale(self, sample):
        is_shared = (
            "covariance" in self.model.varying and "covariance_scale" not in self.model.varying
        )
        return (
            sample["scale"][:, None].repeat(self.component_count, 1)
            if is_shared
            else sample["scale"]
        )

    def _iterate_elementwise_priors(self, sample):
        """Yield name, shape and prior lazily, as a coefficient's prior may depend on sigma."""
        priors, cluster_shape = self.model.priors, self._get_cluster_shape("sigma")
        for k, (name, outcome) in enumerate(self.model.outcomes.items()):
            sd = getattr(priors, f"{outcome.family}_cluster_sd")
            if outcome.family == "gaussian":
                rate = sample["rate"][:, k].reshape(-1, *[1] * len(cluster_shape))
                yield (
                    f"sigma_{name}",
                    cluster_shape,
                    stats.gamma(priors.precision_shape, scale=1 / rate),
                )
                if priors.scale_by_sigma:
                    sd = sd * sample[f"sigma_{name}"].reshape(len(rate), -1, 1)
            if outcome.subject_variance:
                yield (
                    f"nu_{name}",
                    cluster_shape,
                    stats.lognorm(priors.nu_log_sd, scale=priors.nu_median),
                )
            if outcome.family == "negative_binomial":
                distribution = stats.lognorm(
                    priors.dispersion_log_sd, scale=priors.dispersion_median
                )
                yield f"dispersion_{name}", cluster_shape, distribution
            levels = (len(outcome.levels) - 1,) if outcome.family == "categorical" else ()
            cluster_term_count, fixed_term_count = (
                columns.shape[1] for columns in self._build_coefficient_matrices(outcome)
            )
            if cluster_term_count:
                yield (
                    f"beta_{name}",
                    (self.component_count, cluster_term_count, *levels),
                    stats.norm(0, sd),
                )
            if fixed_term_count:
                sd = getattr(priors, f"{outcome.family}_fixed_sd")
                yield f"fixed_{name}", (fixed_term_count, *levels), stats.norm(0, sd)

    def _iterate_outcome_distributions(self, sample):
        """Yield each outcome's SciPy distribution by row, or its categories' probabilities."""
        labels, replicate_count = sample["labels"][:, self.ids], len(sample["labels"])
        effects = np.split(
            sample["effects"][:, self.ids], np.cumsum(self._count_effects_by_outcome()), axis=2
        )
        for (name, outcome), outcome_effects in zip(
            self.model.outcomes.items(), effects, strict=False
        ):
            eta = np.zeros((*labels.shape, 1))
            if outcome.offset:
                eta += self.frame[[outcome.offset]].to_numpy()
            values = (
                self._select_by_label(
                    sample.get(f"beta_{name}", np.zeros((replicate_count, self.component_count))),
                    None,
                    labels,
                ),
                sample.get(f"fixed_{name}", np.zeros(replicate_count))[:, None].repeat(
                    len(self.ids), 1
                ),
                outcome_effects,
            )
            for columns, x in zip(
                (
                    *self._build_coefficient_matrices(outcome),
                    self._build_design_matrix(outcome.random),
                ),
                values,
                strict=True,
            ):
                if columns.size:
                    eta = eta + np.vecmat(columns, x.reshape(replicate_count, *columns.shape, -1))
            yield (
                name,
                outcome,
                self._build_outcome_distribution(sample, name, outcome, labels, eta),
            )

    def _build_outcome_distribution(self, sample, name, outcome, labels, eta):
        match outcome.family:
            case "gaussian":
                return stats.norm(
                    eta[..., 0], self._select_by_label(sample[f"sigma_{name}"], "sigma", labels)
                )
            case "poisson":
                return stats.poisson(np.exp(eta[..., 0]))
            case "negative_binomial":
                size = self._select_by_label(sample[f"dispersion_{name}"], "sigma", labels)
                return stats.nbinom(size, size / (size + np.exp(eta[..., 0])))
            case "bernoulli":
                return stats.bernoulli(special.expit(eta[..., 0]))
            case "binomial":
                return stats.binom(self.frame["trials"].to_numpy(), special.expit(eta[..., 0]))
            case "ordinal":
                cutpoints = self._select_by_label(sample[f"cutpoints_{name}"], "cutpoints", labels)
                return np.diff(special.expit(cutpoints - eta), prepend=0, append=1)
        return special.softmax(np.insert(eta, 0, 0, axis=2), axis=2)
