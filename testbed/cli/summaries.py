"""Results on the terminal in full, as `--verbose` prints them."""

from testbed.analysis import listings
from testbed.analysis.accuracy import Accuracy
from testbed.analysis.audits import NOTHING_TO_CHECK, audit_sentence
from testbed.analysis.grouping import FEW_JOBS, group_names
from testbed.analysis.queueing import has_scheduler, queueing_listing
from testbed.analysis.verdict import Verdict
from testbed.analysis.warmup import has_warmup
from testbed.cli.display import print_lines, print_table, wrapped
from testbed.results.tables import Results


def _print_notes(notes: list[str]) -> None:
    if notes:
        print_lines(["", *(line for note in notes for line in wrapped(note, "Note: "))])


def _print_scaling(results: Results) -> None:
    groups = group_names(results)
    jobs = (job for job in results.summary["jobs"] if job["transforms"])
    if rows := dict.fromkeys((groups[job["name"]], "; ".join(job["transforms"])) for job in jobs):
        print_table("Scaled traces", ["job", "changes"], rows, text_columns=2)


def print_accuracy(results: Results, accuracy: Accuracy, only_true: bool = False) -> None:
    shown = accuracy.of_true_curves() if only_true else accuracy
    if shown.curves:
        print_table(*listings.accuracy_listing(results, shown, FEW_JOBS))
    _print_notes(accuracy.notes)


def print_details(results: Results, verdict: Verdict, accuracy: Accuracy) -> None:
    """The verdict comes last, where the eye is when the command ends."""
    if len(results.iterations):
        print_table(*listings.statistics_listing(results, False, FEW_JOBS, pool=True))
    if has_warmup(results):
        print_table(*listings.statistics_listing(results, True, FEW_JOBS, pool=True))
    if "lost_time" in results.tables:
        print_table(*listings.lost_time_listing(results, FEW_JOBS, pool=True))
    if len(results.tables.get("background", ())):
        print_table(*listings.background_listing(results))
    if has_scheduler(results):
        print_table(*queueing_listing(results))
    _print_scaling(results)
    print_accuracy(results, accuracy)
    if len(verdict.by("p99")) > 1:
        print_table(*listings.ranking_listing(verdict))
    print_lines(["", *(line for each in verdict.sentences for line in wrapped(each))], bold=True)
    print_lines(wrapped(f"{verdict.audit} {verdict.basis}".strip()))
    _print_notes(listings.notes_on_runs(results))
    if "check" in results.tables:
        _print_check(results)


def _print_check(results: Results) -> None:
    table = results.tables["check"]
    if table.empty:
        _print_notes([NOTHING_TO_CHECK])
        return
    title = "Mean iteration time in ms, by the audit of the first seed"
    rows = [
        (
            r.cc,
            r.job,
            f"{r.iterations:g}",
            f"{1000 * r.exact_mean_s:.3f}",
            f"{1000 * r.mean_s:.3f}",
            f"{r.error:+.2%}" + f" ± {r.interval:.2%}" * (r.interval > 0),
        )
        for r in table.itertuples()
    ]
    headers = ["controller", "job", "iterations", "exact", "fast-forward", "error"]
    print_table(title, headers, rows, text_columns=2)
    print_lines(["Contending jobs are chaotic: two exact runs a microsecond apart also differ."])


def print_flows(results: Results) -> None:
    (run,) = results.summary["runs"]
    times_us = results.flows["fct_ns"] / 1000
    figures = times_us.mean(), times_us.median(), times_us.quantile(0.99), times_us.max()
    row = [run["cc"], len(times_us), *(f"{figure:.1f}" for figure in figures)]
    about = listings.estimated_mark(results)
    row += [f"{about * bool(run[name])}{run[name]:,}" for name in listings.COUNTERS]
    headers = ["controller", "flows", "mean", "p50", "p99", "max", *listings.COUNTERS.values()]
    print_table("Flow completion time in us", headers, [row], text_columns=1)
    print_lines(wrapped(audit_sentence(results)))
    _print_notes(listings.notes_on_runs(results))
