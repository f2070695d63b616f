"""What the commands that simulate have in common."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from testbed.cli.display import progress_bars
from testbed.cli.options import default_folder
from testbed.cli.summaries import print_flows, print_results
from testbed.report.files import PAGE, Painter, write_findings, write_page
from testbed.results.drafts import drafting
from testbed.results.folder import save_results
from testbed.results.naming import publishable
from testbed.results.tables import Results
from testbed.scenario.overrides import parse_overrides


def run_and_save(
    run: Callable[..., Results],
    name: str,
    *,
    assignments: Sequence[str],
    out: Path | None,
    overwrite: bool,
    pcap: Sequence[str] = (),
    pcap_window: tuple[float, float] | None = None,
    report: bool | None = None,
    **options: Any,
) -> Results:
    """Jobs get a report unless `report` is False; True also prepares for it during the run."""
    overrides = parse_overrides(assignments)
    if pcap:
        overrides["record.pcap"] = list(pcap)
    if pcap_window:
        overrides["record.pcap_from_ms"], overrides["record.pcap_until_ms"] = pcap_window
    claim = drafting(out or default_folder(name), overwrite, numbered=not out)
    with claim as (folder, draft), Painter() as painter:
        if report:
            painter.start()
        with progress_bars() as progress:
            results = run(
                overrides=overrides, pcap_folder=draft / "pcap", progress=progress, **options
            )
        save_results(results, draft)
        results = publishable(results)  # the report must name things as the tables do
        if "flows" in results.tables:
            print_flows(results)
        else:
            findings = write_findings(results, draft)
            if report is not False:
                write_page(results, *findings, draft, painter)
            print_results(results, *findings)
    page = f"; open {folder / PAGE}" if (folder / PAGE).exists() else ""
    click.echo(f"Results are in {folder}{page}")
    if results.summary["interrupted"]:
        raise KeyboardInterrupt
    return results
