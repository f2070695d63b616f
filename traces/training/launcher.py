"""The harness's child process: loads the data, forks the ranks and runs the training loop."""

import os
import signal
import sys
import threading
from functools import partial
from importlib import import_module
from pathlib import Path

import torch
import torch.distributed as dist

from traces.capture import begin_iterations, describe, end_iteration, record, unrecorded
from traces.graph import TraceError
from traces.training.data import Dataset, load_data
from traces.training.harness import FAILURE_FILE, REQUEST_FILE, Request, TrainingRun, trace_path
from traces.training.job import TrainingJob
from traces.training.method import Method, Metrics
from traces.training.processes import run_ranks

REHEARSED_ROUNDS = 2


def evaluate(method: Method, job: TrainingJob) -> Metrics:
    """Loss on the first training examples, and accuracy on the first held-out ones."""
    data, size = job.data, job.options.evaluation_size
    training = torch.arange(data.training_size)[:size]
    held_out = torch.arange(data.training_size, len(data.labels))[:size]
    inputs, labels = job.examples(torch.cat([training, held_out]))
    with torch.no_grad():
        scores = method.predict(inputs)
    if scores is None:
        return {}
    split = len(training)
    return {
        "loss": torch.nn.functional.cross_entropy(scores[:split], labels[:split]).item(),
        "accuracy": (scores[split:].argmax(dim=1) == labels[split:]).double().mean().item(),
    }


def rehearse(method: Method, job: TrainingJob) -> None:
    """First passes are slow. Replay cycles a short trace, so they would return as a false tail."""
    for _ in range(REHEARSED_ROUNDS):
        method.step()
        evaluate(method, job)
    method.close()


def train_rank(method_type: type[Method], run: TrainingRun, data: Dataset, out: Path) -> None:
    job = TrainingJob(run.recipe, data)
    rehearse(method_type.for_job(job), job)
    with record(out):
        method = method_type.for_job(job)
        method.follow(run.schedule or ())
        dist.barrier()
        describe(startup_iterations=0)
        begin_iterations()
        for _ in range(run.recipe.iterations):
            metrics = method.step()
            with unrecorded():
                metrics |= evaluate(method, job)
            end_iteration(**metrics)
        method.close()


def launch(run: TrainingRun, out: Path) -> None:
    options = run.recipe.parsed_options()
    module, name = run.recipe.info.implementation.split(":")
    method_type = getattr(import_module(f"traces.training.methods.{module}"), name)
    work = partial(train_rank, method_type, run, load_data(options), out)
    run_ranks(work, run.recipe.world_size, "nccl" if options.device == "cuda" else "gloo")
    if not out.exists():
        raise TraceError("training ended, but capture wrote no trace; its reason is printed above")


def stop_with_the_harness() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


def main(folder: Path) -> None:
    threading.Thread(target=stop_with_the_harness, daemon=True).start()
    request = Request.model_validate_json((folder / REQUEST_FILE).read_bytes())
    try:
        for number, run in enumerate(request.runs):
            launch(run, trace_path(folder, number))
    except TraceError as error:
        (folder / FAILURE_FILE).write_text(str(error), "utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
