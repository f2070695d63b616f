"""The files in examples/ run."""

import runpy
from pathlib import Path

import pytest

import testbed

ROOT = Path(__file__).parents[2]


@pytest.mark.usefixtures("needs_ns3")
def test_the_probe_sees_every_byte_on_its_link():
    example = runpy.run_path(str(ROOT / "examples" / "probe.py"))
    meter, links = example["meter"], example["results"].tables["links"].set_index("link")
    assert meter.sent_bytes == links.loc[example["LINK"], "sent_bytes"] > 2 * 10**7
    assert len(meter.readings) > 5


@pytest.mark.parametrize("path", sorted((ROOT / "examples").glob("*.toml")), ids=lambda p: p.stem)
def test_a_study_runs_and_its_jobs_cross_the_fabric(path):
    results = testbed.replay(path, iterations=1, engine="native", processes=1)
    assert (results.tables["counters"]["phase_s"] > 0).all()
