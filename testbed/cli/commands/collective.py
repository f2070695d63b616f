"""collective."""

import re
from pathlib import Path
from typing import Any

import click

from testbed.cli.options import engine_options


def _size_bytes(_: click.Context, __: click.Parameter, text: str) -> int:
    match = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([KMG])I?)?B?\s*", text.upper())
    if not match or (size := round(float(match[1]) * 1024 ** " KMG".index(match[2] or " "))) < 1:
        raise click.BadParameter(f"'{text}' is no size; write 4096, 64K, 128M or 1G")
    return size


@click.command(context_settings={"show_default": True})
@click.argument("op", default="all_reduce")
@click.option("--ranks", type=click.IntRange(2), default=16, help="GPUs, packed into servers.")
@click.option("-b", "--min-bytes", default="1K", callback=_size_bytes, help="K is 1024.")
@click.option("-e", "--max-bytes", default="64M", callback=_size_bytes, help="The largest size.")
@click.option("-f", "--factor", type=click.IntRange(2), default=4, help="From size to size.")
@click.option("--iterations", type=click.IntRange(1), default=5, help="Timed, for each size.")
@click.option("--warmup", type=click.IntRange(0), default=1, help="Operations before those.")
@click.option("--cc", metavar="NAME", help="The controller.  [default: dcqcn]")
@click.option("--scenario", help="Use this scenario's fabric instead of the 288-GPU fat-tree.")
@engine_options
@click.option("--out", type=click.Path(path_type=Path), help="Also write the table to this CSV.")
@click.option("--overwrite", is_flag=True, help="Replace --out if it exists.")
def collective(
    op: str,
    min_bytes: int,
    max_bytes: int,
    factor: int,
    assignments: tuple[str, ...],
    out: Path | None,
    overwrite: bool,
    **options: Any,
) -> None:
    """Time one collective over a range of sizes, with bandwidths as nccl-tests defines them.

    OP is all_reduce, all_gather, reduce_scatter, all_to_all, broadcast, reduce, gather or scatter.
    Job keys apply to it, as in --set jobs.all_reduce=tree or --set jobs.placement=spread.
    """
    from testbed.cli.display import print_table, progress_bar
    from testbed.experiments import bandwidth
    from testbed.results.writing import naming_in_errors
    from testbed.scenario.overrides import parse_overrides

    if min_bytes > max_bytes:
        raise click.UsageError("--min-bytes is above --max-bytes")
    if out and out.exists() and not overwrite:
        raise click.UsageError(f"{out} exists; choose another --out, or --overwrite")
    sizes = [min_bytes]
    while sizes[-1] * factor <= max_bytes:
        sizes.append(sizes[-1] * factor)
    with progress_bar() as progress:
        table = bandwidth.collective(
            op, sizes, overrides=parse_overrides(assignments), total_progress=progress, **options
        )
    headers = ["size (B)", "time (us)", "algbw (GB/s)", "busbw (GB/s)"]
    headers += ["ECN marks", "PFC pauses", "drops"]
    rows = [
        [f"{value:,.2f}" if isinstance(value, float) else f"{value:,}" for value in row]
        for row in table.itertuples(index=False)
    ]
    print_table(op, headers, rows, text_columns=0)
    if out:
        out.parent.mkdir(parents=True, exist_ok=True)
        with naming_in_errors(out):
            table.to_csv(out, index=False)
