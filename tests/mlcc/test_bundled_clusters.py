"""The rule behind `quickstart` and `cluster-288`, and the controllers that a scenario names."""

import pytest

import testbed
from testbed.scenario.loading import load_scenario

METHODS = {"gpt2-loscar", "gpt2-gradient-coding", "gpt2-napts"}
SMALL = """
controllers = ["timely", "dcqcn+mlcc-cut"]
iterations = 1
topology = { kind = "star", hosts = 2 }
jobs = [{ periodic = { compute_ms = 1, size_mb = 0.1 } }]
"""


@pytest.mark.parametrize("name", ["quickstart", "cluster-288"])
def test_nothing_is_scaled_or_retuned_and_our_variant_is_compared(name):
    scenario = load_scenario(name)
    assert {job.trace for job in scenario.jobs} > METHODS
    assert {(j.byte_scale, j.compute_scale, j.ranks) for j in scenario.jobs} == {(1, 1, None)}
    assert scenario.topology.server == "dgx-a100"
    assert scenario.cc == scenario.mlcc == {}
    assert {"dcqcn", "dcqcn+mlcc", "dcqcn+mlcc-cut"} <= set(scenario.controllers)


@pytest.mark.parametrize(
    ("cc", "compared"), [(None, ["timely", "dcqcn+mlcc-cut"]), ("hpcc", ["hpcc"])]
)
def test_a_scenarios_controllers_are_compared_unless_others_are_named(tmp_path, cc, compared):
    (tmp_path / "small.toml").write_text(SMALL)
    results = testbed.compare(tmp_path / "small.toml", cc, engine="native", processes=1)
    assert results.runs["cc"].tolist() == compared


def test_a_controller_file_in_the_list_starts_from_the_scenarios_folder(tmp_path):
    (tmp_path / "small.toml").write_text(SMALL.replace("timely", "mine.py+mlcc"))
    assert load_scenario(tmp_path / "small.toml").controllers[0] == f"{tmp_path}/mine.py+mlcc"
