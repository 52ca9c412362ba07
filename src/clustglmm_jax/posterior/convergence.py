"""Convergence assessment of a mixture fit, with advice for each problem."""

import math
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from clustglmm_jax.inference.run import Run
from clustglmm_jax.posterior.relabeling import DrawSelection

MIN_ESS = 400
MAX_R_HAT = 1.01
MIN_CLUSTER_SIZE = 3
MIN_ENTROPY = 0.6  # below it, clusters overlap so much that their posterior is rarely one mode
_MAX_UNIDENTIFIED_FRACTION = 0.1
_MIN_TESTED_SWEEPS = 500
_MAX_PROJECTED_SWEEPS = 16_000  # a run that would need more has stalled
_LONG_RUN_SWEEPS = 2000
_MULTIMODAL_R_HAT = 1.1  # after a long run, more sweeps would hardly lower it


class ConvergenceReport(NamedTuple):
    problems: tuple[str, ...]
    length_factor: float  # required over current run length; 1 if more draws cannot help
    has_disagreement: bool  # the problem is not only Monte Carlo error; more draws may still help


class Partition(NamedTuple):
    """The subjects with an observed outcome, in their most probable clusters."""

    sizes: Int[np.ndarray, " cluster"]
    entropy: float  # relative: 0 for uniform probabilities, 1 for certainty or one cluster

    @property
    def supported_count(self) -> int:
        """The number of clusters that are large enough to count, and at least 1."""
        return max(int((self.sizes >= MIN_CLUSTER_SIZE).sum()), 1)


def assess_convergence(
    run: Run,
    selection: DrawSelection,
    table: pd.DataFrame,
    partition: Partition,
    *,
    is_sparse: bool,
) -> ConvergenceReport:
    """Assess a run from the bulk ESS and R-hat in `table`, which has no constant parameters."""
    if non_finite_chains := np.flatnonzero(~run.is_finite.all(1)).tolist():
        problem = (
            f"Chains {non_finite_chains} have draws that are not finite. Look for extreme values "
            "in the data, keep standardize=True, or use tighter priors."
        )
        return ConvergenceReport((problem,), 1, has_disagreement=True)

    disagreements = _list_disagreements(selection, partition.supported_count, is_sparse=is_sparse)
    length_factor, length_problems = _assess_run_length(run, table)
    sweep_count = run.draw_count * run.settings.thin
    is_long, r_hat = sweep_count >= _LONG_RUN_SWEEPS, table["r_hat"]
    if is_long and len(selection.reports) > 1 and r_hat.max() > _MULTIMODAL_R_HAT:
        disagreements.append(
            f"After a long run, chains differ in {r_hat.idxmax()} (R-hat {r_hat.max():.2f}), "
            "so the posterior has several modes. Compare them with fit.identify(chains=[0]) and so "
            "on. Fewer clusters or fewer cluster-specific terms usually leave one."
        )
    # After a long run, more draws would not resolve a disagreement.
    problems = disagreements + ([] if disagreements and is_long else length_problems)
    is_too_slow = is_long and length_factor * sweep_count > _MAX_PROJECTED_SWEEPS
    is_stalled = bool(disagreements) or is_too_slow
    # A short run is no evidence against the clusters, unless its chains disagree.
    is_tested = disagreements or (length_problems and sweep_count >= _MIN_TESTED_SWEEPS)
    if is_tested and (advice := _describe_unsupported(partition, is_stalled=is_stalled)):
        problems = [advice, *disagreements]
        if is_stalled:
            disagreements = list(problems)
    if problems and run.info.timed_out:
        problems.append("The run was stopped by max_seconds.")
    if len(selection.reports) == 1:
        problems.append(
            "One chain cannot show that it has found the main mode. Use chains=4."
            if run.chains
            else "Neither one chain nor a guide can show that it is right. Run several chains."
        )
    return ConvergenceReport(
        tuple(problems), 2 if disagreements else length_factor, bool(disagreements)
    )


def _describe_unsupported(partition: Partition, *, is_stalled: bool) -> str | None:
    """Return advice if the number of clusters is why the run has not converged."""
    cluster_count = len(partition.sizes)
    if partition.supported_count < cluster_count:
        reason = f"the smallest holds {partition.sizes.min()} of the subjects"
    elif is_stalled and partition.entropy <= MIN_ENTROPY:
        reason = f"they overlap, with entropy {partition.entropy:.2f}"
    else:
        return None
    return (
        f"The data do not support {cluster_count} clusters: {reason}. Fit again with "
        f"clusters={min(partition.supported_count, cluster_count - 1)}, or leave the number out, "
        "so that the fit chooses it."
    )


def _list_disagreements(
    selection: DrawSelection, supported_count: int, *, is_sparse: bool
) -> list[str]:
    reports, cluster_count, problems = selection.reports, selection.cluster_count, []
    if chains := [report.chain for report in reports if report.status == "few draws"]:
        modal_counts = [report.modal_clusters for report in reports]
        if len(set(modal_counts)) > 1:
            problems.append(
                f"The chains disagree on the number of clusters: {modal_counts}. Chains {chains} "
                f"are left out. Fit again with clusters={supported_count} and with the other "
                "numbers, and compare the fits."
            )
        else:
            hint = f"again with clusters={supported_count}" if is_sparse else "fewer clusters"
            problems.append(
                f"Chains {chains} have few identified draws with {cluster_count} clusters, and "
                f"are left out. Fit {hint}."
            )
    if chains := [report.chain for report in reports if report.status == "other mode"]:
        problems.append(
            f"Chains {chains} found other clusters than the best-fitting chain, and are left out. "
            f"See theirs with fit.identify(chains={chains[:1]}). Fewer clusters or fewer "
            "cluster-specific terms usually leave one mode."
        )
    used = [report for report in reports if report.status == "used"]
    fraction = 1 - sum(r.share_identified for r in used) / sum(r.share_with_clusters for r in used)
    if fraction > _MAX_UNIDENTIFIED_FRACTION:
        problems.append(
            f"The {cluster_count} clusters cannot be told apart in {fraction:.0%} of the draws. "
            f"Fit fewer, such as clusters={min(supported_count, cluster_count - 1)}."
        )
    return problems


def _assess_run_length(run: Run, table: pd.DataFrame) -> tuple[float, list[str]]:
    """Return the required over the current run length, and a message if the run is too short."""
    if table.isna().any(axis=None):
        return 2, [f"There are too few draws for ESS and R-hat. {_suggest_more_draws(run, 500)}"]
    ess, r_hat = table["ess_bulk"], table["r_hat"]
    if ess.min() >= MIN_ESS and r_hat.max() < MAX_R_HAT:
        return 1, []
    # Both the ESS and 1 / (R-hat − 1) grow in proportion to the length.
    length_factor = max(1.15 * MIN_ESS / ess.min(), (r_hat.max() - 1) / (MAX_R_HAT - 1))
    extra_draw_count = (
        math.ceil(run.draw_count * np.clip(1.5 * length_factor - 1, 1, 50) / 100) * 100
    )
    return length_factor, [
        f"The run is too short: the smallest bulk ESS is {ess.min():.0f} ({ess.idxmin()}; "
        f"{MIN_ESS} needed) and the largest R-hat {r_hat.max():.3f} ({r_hat.idxmax()}; "
        f"below {MAX_R_HAT} needed). {_suggest_more_draws(run, extra_draw_count)}"
    ]


def _suggest_more_draws(run: Run, draw_count: int) -> str:
    if run.chains:
        return f"Continue with fit = fit.resume({draw_count})."
    return f"Take {draw_count} more draws in each chain of your own run."
