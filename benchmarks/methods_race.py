"""Time to a loss for four training methods, under each controller, as load and stragglers grow.

python benchmarks/methods_race.py FOLDER [--cc NAME,...] [--seeds N]

Each method really trains one small transformer on digits with four workers, so its losses are
real. Its compute times come from the A100's model, and nothing is scaled. The same command
resumes. It prints the times behind docs/training.md, and leaves every run in FOLDER/times.csv.
"""

import argparse
import shutil
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

import testbed
from testbed.analysis.accuracy import RETRAINED_FOLDER
from testbed.intervals import mean_interval
from traces.training.harness import train

WORKERS, TARGET_LOSS = 4, 0.5
# How many times slower one worker is, all the time, and the number of rival jobs.
CONDITIONS = ((1, 0), (1, 4), (3, 0), (3, 2), (3, 4), (6, 4))
# GPT-2's DDP sends about 33 times as many bytes for each second of compute, so at this rate the
# small model depends on the network about as much as GPT-2 does at 100 Gb/s.
LINK_GBPS = 3
RIVAL = {"compute_ms": 6, "size_mb": 0.75}  # alone, it fills the link a quarter of the time
LOCAL_TICKS = 6  # LOSCAR's default, before a send and again while it is under way
ITERATIONS = {"ddp": 45, "loscar": 14, "gradient-coding": 50, "napts": 40}  # past the target
SIDE = WORKERS + max(rivals for _, rivals in CONDITIONS)  # GPUs on each side of the shared link


def captured(folder: Path, method: str, slowdown: int) -> Path:
    """Every method has its default step size. LOSCAR knows which worker is slow, as it should."""
    name, options = method, dict[str, object]()
    if method == "napts":
        options = {"model": "transformer", "batch_size": 32 * WORKERS}  # as DDP's in all
    if method == "loscar":
        name = f"{method}-{slowdown}"
        options = {"step_times": [slowdown, 1, 1, 1], "periods": LOCAL_TICKS // slowdown}
    if not (out := folder / f"{name}.trace").exists():
        iterations = ITERATIONS[method]
        train(method, workers=WORKERS, iterations=iterations, options=options, gpu="a100", out=out)
    return out


def scenario(trace: Path, method: str, slowdown: int, rivals: int) -> dict[str, Any]:
    """Two workers are on each side of the shared link, and each rival has a GPU on each."""
    gpus = [0, 1, SIDE, SIDE + 1] + [SIDE + 2] * (method == "gradient-coding")  # its server
    job: dict[str, Any] = {"name": method, "trace": str(trace), "placement": gpus, "jitter": 0}
    job |= {"iterations": ITERATIONS[method], "start_ms": 50}  # the rivals are under way by then
    if method != "loscar":  # whose trace holds the slow worker already
        job["stragglers"] = [{"rank": 0, "slowdown": slowdown}]
    others = [
        {"name": f"rival-{gpu}", "periodic": RIVAL, "placement": [gpu, SIDE + gpu]}
        | {"iterations": 1, "jitter": 0.05, "start_jitter_ms": 8}
        for gpu in range(WORKERS, WORKERS + rivals)
    ]
    topology = {"kind": "dumbbell", "hosts_per_side": SIDE, "nic_gbps": LINK_GBPS}
    return {"topology": topology, "jobs": [job, *others], "target_loss": TARGET_LOSS, "warmup": 0}


def race(folder: Path, method: str, slowdown: int, rivals: int, **options: Any) -> pd.DataFrame:
    out = folder / f"{method}-slow{slowdown}-rivals{rivals}"
    if not (out / "summary.json").exists():
        chosen = scenario(captured(folder, method, slowdown), method, slowdown, rivals)
        results = testbed.compare(chosen, engine="native", exact=True, split=False, **options)
        testbed.save_results(results, out)
    for other in folder.glob(f"{method}-*/{RETRAINED_FOLDER}"):  # equal schedules train once
        if other.parent != out:
            shutil.copytree(other, out / RETRAINED_FOLDER, dirs_exist_ok=True)
    accuracy = testbed.time_to_loss(testbed.load_results(out), out)
    if any(curve.needs for curve in accuracy.curves):
        accuracy = testbed.retrain(out)
    if not accuracy.times["true_curve"].all():
        raise SystemExit(f"{out}: {' '.join(accuracy.notes)}")
    return accuracy.times.assign(slowdown=slowdown, rivals=rivals)


def cell(times_s: pd.Series) -> str:
    if (missed := times_s.isna()).any():
        return f"missed in {missed.sum()} of {len(times_s)}"
    interval_ms = 1000 * mean_interval(times_s)
    return f"{1000 * times_s.mean():,.0f}" + f" ± {interval_ms:,.0f}" * bool(interval_ms >= 0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cc", default="dcqcn,dcqcn+mlcc,dcqcn+mlcc-cut,timely,hpcc")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--processes", type=int)
    options = vars(parser.parse_args())
    (folder := options.pop("folder")).mkdir(parents=True, exist_ok=True)
    cells = product(ITERATIONS, CONDITIONS)
    times = pd.concat(race(folder, method, *each, **options) for method, each in cells)
    times.to_csv(folder / "times.csv", index=False)
    for cc, own in times.groupby("cc", sort=False):
        by_cell = own.groupby(["rivals", "slowdown", "job"])["time_to_target_s"].agg(cell)
        print(f"\nTime to a loss of {TARGET_LOSS} in ms, under {cc}")
        print(by_cell.unstack()[list(ITERATIONS)].to_string())
    print(times.groupby(["job", "slowdown"])["iterations_to_target"].agg(["min", "max"]))


if __name__ == "__main__":
    main()
