"""One of two local hosts. Arguments: coordinator address, host index, output directory."""

import sys

import jax
import pytest

import clustglmm_jax as cg
from tests.support import panel

MODEL = cg.Model({"level": cg.Outcome("gaussian", random="0")}, subject="id", clusters=1)
OPTIONS = {"draws": 10, "warmup": 4, "progress": False}


def run_fits():
    datasets = {f"member{k}": panel.simulate_data(20, seed=k)[0] for k in range(3)}
    return MODEL.fit_many(datasets, **OPTIONS) | {
        "single": MODEL.fit(datasets["member0"], **OPTIONS)
    }


if __name__ == "__main__":
    address, host_index, output_directory = sys.argv[1:]
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        2,
        int(host_index),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    assert len(jax.devices()) == 4
    for name, fit in run_fits().items():
        fit.save(f"{output_directory}/{name}-{host_index}.nc")
    host_data = panel.simulate_data(20, seed=int(host_index))[0]
    with pytest.raises(ValueError, match="hosts have different data"):
        MODEL.fit(host_data, **OPTIONS)
    with pytest.raises(ValueError, match="hosts have different data"):
        MODEL.fit_many({"same key": host_data}, **OPTIONS)
