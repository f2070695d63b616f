"""capture, import and inspect."""

import json
from pathlib import Path
from typing import Any

import click

from testbed.cli.new_traces import announce, check_dry, gpu_options, target_of, trace_out

MOST_LISTED = 12


def _written_ns(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.is_file() else None


@click.command(context_settings={"allow_interspersed_args": False})
@trace_out
@click.option("--skip-iterations", type=click.IntRange(0), default=0, help="Start after these.")
@click.option(
    "--iterations", type=click.IntRange(1), help="Record this many.  [default: all; 50 on GPUs]"
)
@gpu_options
@click.option("--ranks", type=int, help="With --dry: the job's size.  [default: torchrun's]")
@click.option("--all-ranks", is_flag=True, help="With --dry: run every rank, not just a few.")
@click.option(
    "--expert-skew",
    type=float,
    default=0.0,
    help="With --dry: expert i gets tokens in proportion to i ** -SKEW.  [default: 0, evenly]",
)
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
def capture(
    out: Path | None, overwrite: bool, command: tuple[str, ...], dry: bool, **options: Any
) -> None:
    """Record an unmodified PyTorch job.

    For example: testbed capture --out job.trace -- torchrun --nproc-per-node 4 train.py

    With no GPU: testbed capture --dry --gpu h100 --ranks 64 --out job.trace -- python train.py
    """
    from traces.capture.dry.command import ScriptFailed
    from traces.capture.launch import capture_command, capture_dry
    from traces.storage import load_trace

    target = target_of(out, "job", overwrite)
    check_dry(dry, options["gpu"])
    if dry:
        try:
            announce(capture_dry(command, target, **options), target, err=True)
        except ScriptFailed as failure:
            click.echo(f"No trace was written: {failure}", err=True)
            raise SystemExit(failure.code) from None
        return
    for name in ("ranks", "all_ranks", "expert_skew"):
        if options.pop(name):
            raise click.UsageError(f"--{name.replace('_', '-')} goes with --dry")
    before_ns = _written_ns(target)
    code = capture_command(command, target, **options)
    if _written_ns(target) != before_ns:  # a job may fail too early, or another node may write it
        announce(load_trace(target), target, err=True)  # standard output is the job's
    raise SystemExit(code)


@click.command("import")
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))
@trace_out
def import_(paths: tuple[Path, ...], out: Path | None, overwrite: bool) -> None:
    """Make a trace of profiler JSON, Chakra, SimAI, AICB or pcap files."""
    from traces.importers import import_trace
    from traces.storage import save_trace

    target = target_of(out, paths[0].resolve().name.split(".")[0], overwrite)
    trace = import_trace(paths)
    save_trace(trace, target)
    announce(trace, target)


@click.command()
@click.argument("trace")
@click.option("--json", "as_json", is_flag=True, help="Print the facts as JSON.")
def inspect(trace: str, as_json: bool) -> None:
    """Show what a TRACE holds and where it came from."""
    from traces.bundled import trace_path
    from traces.storage import is_trace_file, load_outline
    from traces.summary import summarise

    path = trace_path(trace)
    if is_trace_file(path):
        facts = summarise(load_outline(path))
    else:
        from traces.importers import import_trace

        facts = summarise(import_trace([path]))
    if as_json:
        click.echo(json.dumps(facts, indent=1))
        return
    from testbed.cli.display import print_table

    operations, origin = facts.pop("operations"), facts.pop("origin")
    rows = [(name.replace("_", " "), _plain(value)) for name, value in (facts | origin).items()]
    print_table(trace, ["fact", "value"], [row for row in rows if row[1]], text_columns=2)
    totals = [
        (op, f"{total['count']:,}", f"{total['bytes']:,}") for op, total in operations.items()
    ]
    title = "The lowest captured rank, over all iterations"
    print_table(title, ["operation", "count", "bytes"], totals, text_columns=1)


def _plain(value: Any) -> str:
    if isinstance(value, dict):
        value, separator = [f"{key}: {item}" for key, item in value.items()], ", "
    elif isinstance(value, list):
        separator = "\n" if any(" " in str(item) for item in value) else ", "
    if isinstance(value, list):
        more = [f"and {len(value) - MOST_LISTED:,} more; --json has all"] * (
            len(value) > MOST_LISTED
        )
        return separator.join(map(str, value[:MOST_LISTED] + more))
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.6g}" if isinstance(value, float) else "" if value is None else str(value)
