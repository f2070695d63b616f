"""Jobs of different lengths each have their own warm-up."""

import pandas as pd
import pytest

import testbed
from testbed.analysis.verdict import verdict
from testbed.report.files import write_findings

LENGTHS = {"brief": 2, "short": 4, "long": 30, "longest": 100}
JOB = {"periodic": {"compute_ms": 0.1, "size_mb": 0.01}, "jitter": 0.1}


def replayed(**options):
    jobs = [JOB | {"name": name, "iterations": count} for name, count in LENGTHS.items()]
    scenario = {"topology": {"kind": "star"}, "jobs": jobs}
    return testbed.replay(scenario, engine="native", processes=1, **options)


@pytest.mark.parametrize(
    ("warmup", "left_out", "words"),
    [(None, [0, 1, 10, 30], "after warm-ups of 0 to 30"), (1, [1] * 4, "after a warm-up of 1")],
)
def test_each_job_leaves_out_a_third_unless_a_number_is_given(tmp_path, warmup, left_out, words):
    results = replayed(warmup=warmup)
    by_job = results.iterations.groupby("job")["duration_s"]
    kept = [by_job.get_group(job).iloc[n:] for job, n in zip(LENGTHS, left_out, strict=True)]
    ranked = verdict(results)
    assert words in ranked.basis
    assert ranked.by("mean")["time_s"].item() == pytest.approx(sum(map(pd.Series.mean, kept)) / 4)

    write_findings(results, tmp_path)
    table = pd.read_csv(tmp_path / "statistics.csv")
    assert not table.duplicated(["job", "warmup"]).any()
    last = table.groupby("job").last().loc[list(LENGTHS)]
    assert last["warmup"].tolist() == left_out
    assert last["samples"].tolist() == list(map(len, kept))
