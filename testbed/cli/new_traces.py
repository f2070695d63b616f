"""What the commands that make a trace share."""

from pathlib import Path
from typing import TYPE_CHECKING

import click

from testbed.cli.options import together

if TYPE_CHECKING:
    from traces.graph import Trace

trace_out = together(
    click.option(
        "--out", type=click.Path(path_type=Path), help="The trace file.  [default: NAME.trace]"
    ),
    click.option("--overwrite", is_flag=True, help="Replace --out if it exists."),
)
gpu_options = together(
    click.option(
        "--gpu",
        type=str.lower,
        metavar="a100|h100",
        help="Time the compute with a model of this GPU, on a machine that need not have one.",
    ),
    click.option("--dry", is_flag=True, help="Skip the arithmetic, so that any size runs quickly."),
)


def check_dry(dry: bool, gpu: str | None) -> None:
    if dry and not gpu:
        raise click.UsageError("--dry needs the GPU to model, such as --gpu h100")


def target_of(out: Path | None, name: str, overwrite: bool) -> Path:
    target = out or Path(f"{name}.trace")
    if target.is_file() and target.stat().st_size and not overwrite:
        raise click.UsageError(f"{target} exists; choose another --out, or add --overwrite")
    return target


def announce(trace: "Trace", target: Path, err: bool = False) -> None:
    from testbed.analysis.wording import counted
    from testbed.cli.display import wrapped

    for note in trace.notes:
        click.echo("\n".join(wrapped(note, "Note: ")), err=err)
    size = f"{counted(trace.world_size, 'rank')}, {counted(trace.iterations, 'iteration')}"
    click.echo(f"Wrote {target}: {size}", err=err)
