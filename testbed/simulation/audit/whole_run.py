"""The long audit of a run that is small enough to repeat whole as packets."""

from testbed.simulation.audit.estimates import Estimate
from testbed.simulation.audit.findings import Findings, check_table, summary_of
from testbed.simulation.setup import Outcome, Setup


def whole_run_findings(setup: Setup, fast: Outcome, exact: Outcome) -> Findings:
    """Nothing is left unsampled, so its intervals are 0."""
    if not exact.totals["finished"]:
        raise KeyboardInterrupt
    fast_s, exact_s = (
        each.tables["iterations"].groupby("job", sort=False)["duration_s"].mean()
        for each in (fast, exact)
    )
    # The exact run lacks the error models that `prepare` added.
    lossy = set(fast.tables["counters"].query("drops > 0")["job"]) if setup.prepare else set()
    jobs = [job for job in setup.measured_jobs if job.name not in lossy]
    names_of: dict[str, list[str]] = {}
    for job in jobs:
        if fast.fluid_qps[job.name]:
            names_of.setdefault(job.controller_under(setup.arm.controller).name, []).append(
                job.name
            )

    def error_of(names: list[str]) -> Estimate:
        return Estimate(float(fast_s[names].sum() / exact_s[names].sum() - 1), 0.0)

    if not names_of:
        return Findings(None, check_table([]))
    rows = [
        (job.name, job.iterations, exact_s[job.name], fast_s[job.name], *error_of([job.name]))
        for job in jobs
    ]
    by_controller = {name: error_of(names) for name, names in names_of.items()}
    cost = exact.totals["data_packet_hops"], exact.totals["cpu_s"]
    summary = summary_of(error_of([job.name for job in jobs]), by_controller, 1, 1.0, *cost)
    return Findings(summary, check_table(rows))
