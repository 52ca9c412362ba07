"""Add draws to runs, in rounds that an interrupt or a deadline can end."""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from typing import NamedTuple, Self

import jax
import numpy as np

from clustglmm_jax._arrays import stack_trees, unstack_tree
from clustglmm_jax.inference import gibbs
from clustglmm_jax.inference.blocks import Block, Program
from clustglmm_jax.inference.chain import Chain
from clustglmm_jax.inference.gibbs import Trace
from clustglmm_jax.inference.run import Run, compute_strides, thin_draws
from clustglmm_jax.inference.runner import Runner
from clustglmm_jax.models.likelihood import Data

_SWEEPS_BETWEEN_DEADLINE_CHECKS = 20
_FIRST_STAGE_DRAWS, _STAGE_GROWTH = 100, 5


class SamplingInterrupted(KeyboardInterrupt):
    """Carries the draws so far out of an interrupted fit of one data set."""

    def __init__(self, run: Run) -> None:
        self.run = run


class _Stage(NamedTuple):
    """A run and the rounds since. A stage's snapshots have strides that suit its length.

    So a run that stops early has enough of them. Each round ends at a draw, from where a chain can
    resume exactly.
    """

    run: Run
    end: int
    strides: tuple[int, int]
    draw_count: int
    rounds: tuple[tuple, ...] = ()
    position: tuple | None = None  # the chains' sweep counts and states after the last round

    @classmethod
    def create(cls, data: Data, run: Run, target: int) -> Self:
        end = min(target, max(_STAGE_GROWTH * run.draw_count, _FIRST_STAGE_DRAWS))
        labels, effects = compute_strides(data, run.settings, end)
        strides = max(labels, run.labels.stride), max(effects, run.effects.stride)
        return cls(run, end, strides, run.draw_count)

    def append_round(self, position: tuple, trace: Trace) -> Self:
        latent = [
            thin_draws(x, k, self.draw_count)
            for x, k in zip(trace.latent, self.strides, strict=True)
        ]
        arrays = jax.tree.map(np.copy, (trace.records, *latent))
        count = self.draw_count + trace.records.sizes.shape[1]
        return self._replace(draw_count=count, rounds=(*self.rounds, arrays), position=position)

    def build_run(self) -> Run:
        if not self.rounds:
            return self.run
        run, (records, labels, effects) = self.run, zip(*self.rounds, strict=True)
        positions = unstack_tree(jax.tree.map(np.copy, self.position))
        return run._replace(
            chains=tuple(
                chain._replace(sweep_count=sweeps, state=state)
                for chain, (sweeps, state) in zip(run.chains, positions, strict=True)
            ),
            records=jax.tree.map(lambda *x: np.concatenate(x, axis=1), run.records, *records),
            labels=run.labels.append_values(labels, self.strides[0]),
            effects=run.effects.append_values(effects, self.strides[1]),
        )


def get_program(sampler: str) -> Program:
    """Return the loop of sweeps for one of `SAMPLERS`."""
    if sampler == "hmc-gibbs":
        from clustglmm_jax.inference import hmc_gibbs  # which imports NumPyro

        return hmc_gibbs.run_sweeps
    return gibbs.run_sweeps


def get_signature(run: Run) -> Hashable:
    """Return a value that is equal for runs whose chains can share a block."""
    hmc = run.chains[0].tuning.hmc
    return run.settings.thin, hmc.basis.shape, hmc.modes is None


def extend_runs(runner: Runner, requests: Sequence[tuple[Run, int]]) -> list[Run]:
    """Sample until each run has its requested draws, or has some and the deadline has passed."""
    (runs, targets), control = zip(*requests, strict=True), runner.control
    settings, data = runs[0].settings, runner.targets[0].data
    draw_count = max(target - run.draw_count for run, target in requests)
    control.bar.set_phase("sampling", settings.chains * draw_count * settings.thin)
    sweep_count = runner.blocks[0].capacity
    if control.deadline < math.inf:
        sweep_count = min(sweep_count, _SWEEPS_BETWEEN_DEADLINE_CHECKS)
    take_draws = partial(_take_draws, program=get_program(settings.sampler), thin=settings.thin)

    def advance_stage(stage: _Stage, target: int, result: tuple) -> _Stage:
        if stage.draw_count == target:
            return stage
        stage = stage.append_round(*result)
        is_complete = stage.draw_count == stage.end
        return _Stage.create(data, stage.build_run(), target) if is_complete else stage

    stages = [_Stage.create(data, *request) for request in requests]
    try:
        chains = runner.put([stack_trees(run.chains) for run in runs])
        while remaining := [x.end - x.draw_count for x in stages if x.draw_count < x.end]:
            if all(stage.draw_count for stage in stages) and control.is_overdue():
                break
            count = min(max(sweep_count // settings.thin, 1), *remaining)
            outputs = runner.map(partial(take_draws, count=count), chains)
            chains = [chain for chain, _ in outputs]
            results = [((chain.sweep_count, chain.state), trace) for chain, trace in outputs]
            # One assignment, so that an interrupt leaves whole rounds only.
            stages = list(map(advance_stage, stages, targets, runner.fetch(results)))
        runs = [stage.build_run() for stage in stages]
    except KeyboardInterrupt:
        raise SamplingInterrupted(stages[0].build_run()) from None
    return [
        run._replace(info=run.info._replace(timed_out=run.draw_count < target))
        for run, target in zip(runs, targets, strict=True)
    ]


def _take_draws(
    block: Block, chain: Chain, *, program: Program, thin: int, count: int
) -> tuple[Chain, Trace]:
    """Return `count` draws on the host. Only a single draw may take more than one call."""
    for start in range(0, count * thin, block.capacity):
        length = min(block.capacity, count * thin - start)
        chain, trace = block.advance(program, chain, np.full(length, np.nan))
    rows = *[slice(None)] * len(block.shape), slice((length - 1) % thin, length, thin)
    return chain, jax.tree.map(lambda x: x[rows], jax.device_get(trace))
