"""Our variant where jobs meet on many links, and where a job has no rival."""

import pytest

import testbed


def mean_s(jobs, topology, cc, iterations, warmup):
    """By controller, after the warm-up; and the same for the jobs alone."""
    shared = {"ranks": 16, "placement": "random", "jitter": 0.005, "start_jitter_ms": 20}
    scenario = {"iterations": iterations, "topology": topology, "jobs": [shared | jobs]}
    results = testbed.compare(scenario, cc, engine="native", fast_forward=True, processes=1)
    settled = results.iterations.query(f"iteration >= {warmup}")
    return settled.groupby("cc")["duration_s"].mean(), settled["isolated_s"].mean()


@pytest.mark.parametrize("collectives", ["nccl", "ideal"])
@pytest.mark.parametrize("base", ["dcqcn", "timely", "hpcc"])
def test_a_lone_job_pays_at_most_one_percent(base, collectives):
    job = {"periodic": {"compute_ms": 120, "size_mb": 2500}, "collectives": collectives}
    together, alone = mean_s(job, {"oversubscription": 2}, f"{base}+mlcc-cut", 3, 1)
    assert together.item() < 1.01 * alone


def test_most_of_the_contention_loss_is_regained_under_ecmp():
    jobs = {"periodic": {"compute_ms": 150, "size_mb": 2000}, "copies": 6}
    together, alone = mean_s(jobs, {"pods": 2, "oversubscription": 2}, "dcqcn,dcqcn+mlcc-cut", 8, 4)
    assert together["dcqcn"] > 1.1 * alone
    assert together["dcqcn+mlcc-cut"] - alone < 0.5 * (together["dcqcn"] - alone)


@pytest.mark.parametrize("base", ["dcqcn", "timely", "hpcc"])
def test_jobs_with_short_phases_gain_and_no_port_pauses(base):
    job = {"periodic": {"compute_ms": 2.1, "size_mb": 3}, "jitter": 0.005, "start_jitter_ms": 1}
    topology = {"kind": "leaf-spine", "leaves": 2, "servers_per_leaf": 5, "gpus_per_server": 1}
    scenario = {
        "topology": topology | {"nic_gbps": 25, "oversubscription": 2.5},
        "jobs": [job | {"placement": [n, 5 + n]} for n in range(5)],
    }
    options = {"engine": "native", "exact": True, "split": False, "processes": 1}
    results = testbed.compare(scenario, f"{base},{base}+mlcc-cut", **options)
    plain, ours = results.statistics(settled=True).groupby("cc", sort=False)["mean_s"].mean()
    assert ours < plain
    assert results.runs["pfc_pauses"].iloc[1] == 0


def test_a_small_ddp_job_does_not_pay_for_a_large_ones_gain():
    job = {"ranks": 4, "placement": "scatter", "start_jitter_ms": 200}
    lengths = {"resnet50-ddp": 15, "gpt2-ddp": 12, "bert-ddp": 6}
    topology = {"kind": "leaf-spine", "leaves": 4, "servers_per_leaf": 1, "server": "dgx-a100"}
    scenario = {
        "topology": topology | {"oversubscription": 8},
        "jobs": [job | {"trace": name, "iterations": n} for name, n in lengths.items()],
    }
    options = {"engine": "native", "fast_forward": True, "split": False, "processes": 1}
    results = testbed.compare(scenario, "dcqcn,dcqcn+mlcc-cut", **options)
    means_s = results.statistics(settled=True).pivot(index="job", columns="cc", values="mean_s")
    ratios = means_s["dcqcn+mlcc-cut"] / means_s["dcqcn"]
    assert ratios.max() < 1.02
    assert ratios.mean() < 0.97
