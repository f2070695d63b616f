"""Tests the papers' claims on real multi-process runs. Prints the figures of docs/validation.md.

python benchmarks/training_claims.py [SECTION...]
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from traces.graph import Decision, Trace
from traces.training import codes
from traces.training.catalog import make_recipe
from traces.training.data import load_data
from traces.training.harness import TrainingRun, train_many
from traces.training.options import GradientCodingOptions, Options

SEEDS = range(3)
MLP_STEPS = (0.05, 0.1, 0.2, 0.4, 0.8)
LOGISTIC_STEPS = (0.4, 1.6, 3.2, 6.4, 12.8, 25.6)
# Every training example counts once in both the objective and the reported loss.
CONVEX = {"dtype": "float64", "evaluation_size": 1500, "split": "by-label"}

Settings = Mapping[str, object]


def compare(
    method: str,
    workers: int,
    iterations: int,
    variants: Sequence[Settings],
    common: Mapping[str, object] = {},
    seeds: Sequence[int] = SEEDS,
    schedule: Callable[[int], list[Decision]] | None = None,
) -> list[list[Trace]]:
    """For each variant, a trace per seed."""
    runs = [
        TrainingRun(
            recipe=make_recipe(
                method,
                workers=workers,
                iterations=iterations,
                seed=seed,
                options={**common, **variant},
            ),
            schedule=schedule(seed) if schedule else None,
        )
        for variant in variants
        for seed in seeds
    ]
    traces = train_many(runs)
    return [traces[start : start + len(seeds)] for start in range(0, len(runs), len(seeds))]


def losses(trace: Trace) -> np.ndarray:
    return np.nan_to_num(np.array(trace.metrics["loss"], float), nan=np.inf, posinf=np.inf)


def late_loss(traces: Sequence[Trace], optimum: float = 0.0) -> float:
    """The mean distance of the loss from `optimum`, over the last tenth of the iterations."""
    return fmean(abs(losses(trace)[-trace.iterations // 10 :] - optimum).mean() for trace in traces)


def rounds_to(traces: Sequence[Trace], target: float, optimum: float = 0.0) -> float:
    """Mean rounds until the loss stays within `target` of `optimum`; infinite if it never does."""
    counts = []
    for trace in traces:
        last_miss = np.flatnonzero(abs(losses(trace) - optimum) > target).max(initial=-1)
        counts.append(np.inf if last_miss + 1 == trace.iterations else last_miss + 2)
    return fmean(counts)


def optimal_loss(l2: float) -> float:
    """The loss at the optimum of penalised logistic regression on digits, by scikit-learn."""
    data = load_data(Options())
    size = data.training_size
    inputs = np.c_[data.inputs[:size].flatten(1).numpy(), np.ones(size)]
    labels = data.labels[:size].numpy()
    solver = LogisticRegression(C=1 / (l2 * size), fit_intercept=False, solver="newton-cholesky")
    solver.set_params(tol=1e-14).fit(inputs, labels)
    return log_loss(labels, solver.predict_proba(inputs))


def across(variants: Sequence[Settings], step_sizes: Sequence[float]) -> list[Settings]:
    return [{**variant, "step_size": size} for variant in variants for size in step_sizes]


def print_tuned(
    variants: Sequence[Settings], step_sizes: Sequence[float], scores: Sequence[float], what: str
) -> None:
    for variant, row in zip(variants, np.reshape(scores, (len(variants), -1)), strict=True):
        each = ", ".join(f"{size}: {at:.3g}" for size, at in zip(step_sizes, row, strict=True))
        print(f"  {variant}: {what} {row.min():.3g} at its best step size ({each})")


def loscar() -> None:
    """MLP, 4 workers. At one delay, all merges' rounds last equally long."""
    common = {"model": "mlp"}
    merges = [{"merge": merge} for merge in ("corrected", "overwrite", "blocking")]
    for delay, fraction, rounds in ((6, 0.1, 100), (48, 0.1, 30), (48, 0.5, 30)):
        # Blocking takes no steps during the delay, so one delay covers it.
        variants = [
            {**merge, "delay": delay, "fraction": fraction}
            for merge in (merges if delay == 6 else merges[:2])
        ]
        results = compare("loscar", 4, rounds, across(variants, MLP_STEPS), common)
        print_tuned(
            variants, MLP_STEPS, [rounds_to(traces, 0.5) for traces in results], "rounds to 0.5:"
        )
        print_tuned(
            variants, MLP_STEPS, [late_loss(traces) for traces in results], f"loss at {rounds}:"
        )
    variants = [{"fraction": fraction} for fraction in (1, 0.1, 0.001)]
    variants += [{"split": "by-label", "delay": delay} for delay in (0, 6, 48)]
    for variant, traces in zip(variants, compare("loscar", 4, 30, variants), strict=True):
        print(f"  transformer, {variant}: loss at 30: {late_loss(traces):.3g}")


def coding() -> None:
    """Decoding error with m = 2 over 2,000 draws; then training, a worker late one time in four."""
    rng = np.random.default_rng(0)
    for assignment, workers in (("bibd", 7), ("bibd", 13), ("strongly-regular", 13), ("coset", 16)):
        options = GradientCodingOptions.model_validate({"assignment": assignment})
        code = codes.choose_code(options, workers)
        naive = codes.Code(code.assignment, "naive", code.chunks)
        for late in (0, 2):
            print(
                f"  {assignment} n={workers} s={late}: "
                f"error {code.mean_error(workers - late, 2000, rng):.3g}, "
                f"bound {codes.spectral_bound(code, late):.3g}, "
                f"naive {naive.mean_error(workers - late, 2000, rng):.3g}"
            )

    def bernoulli(seed: int) -> list[Decision]:
        in_time = np.random.default_rng(seed).random((200, 7)) > 0.25
        return [
            Decision(i, 7, tuple(np.flatnonzero(row).tolist())) for i, row in enumerate(in_time)
        ]

    variants = [{"encoding": encoding} for encoding in ("random-diagonal", "naive", "uncoded")]
    common = {"model": "logistic", "deadline_ms": 1}
    results = compare(
        "gradient-coding", 7, 200, across(variants, LOGISTIC_STEPS), common, schedule=bernoulli
    )
    print_tuned(variants, LOGISTIC_STEPS, [late_loss(traces) for traces in results], "loss at 200:")


def napts() -> None:
    """MLP on 4 stages, 120 iterations, 10 seeds."""
    variants = [{"variant": name} for name in ("tr", "ntr", "apts", "apts-a", "napts")]
    results = compare("napts", 4, 120, variants, {"evaluation_size": 1500}, seeds=range(10))
    for variant, traces in zip(variants, results, strict=True):
        nodes = [node for trace in traces for rank in trace.ranks.values() for node in rank]
        rejections = sum(count or 0 for trace in traces for count in trace.metrics["rejections"])
        print(
            f"  {variant}: {rejections:.0f} rejections, "
            f"loss {fmean(losses(trace)[-1] for trace in traces):.3f}, "
            f"accuracy {fmean(trace.metrics['accuracy'][-1] or 0 for trace in traces):.3f}, "
            f"{sum(node.size_bytes for node in nodes if node.op == 'send') / 1e6:.1f} MB sent"
        )


def proxskip() -> None:
    """Logistic regression, 4 workers with different labels, one seed."""
    for l2, rounds in ((0.1, 1000), (0.01, 5000)):
        common, optimum = {**CONVEX, "l2": l2}, optimal_loss(l2)
        for variant, length in (({}, rounds // 10), ({"probability": 1}, rounds)):
            (traces,) = compare("proxskip", 4, length, [variant], common, seeds=[0])
            print(f"  l2={l2} {variant}: {rounds_to(traces, 1e-4, optimum):.0f} rounds to 1e-4")
    common = {**CONVEX, "l2": 0.1, "batch_size": 25, "gradient": "minibatch", "step_size": 1 / 36}
    for method in ("proxskip", "vr-proxskip"):
        (traces,) = compare(method, 4, 400, [{}], common, seeds=[0])
        print(f"  {method} on minibatches: error {late_loss(traces, optimal_loss(0.1)):.1e}")
    variants = [{"cohort": 4}, {"cohort": 2}]
    results = compare("5gcs", 4, 800, variants, {**CONVEX, "l2": 0.1}, seeds=[0])
    for variant, traces in zip(variants, results, strict=True):
        print(f"  5gcs {variant}: {rounds_to(traces, 1e-4, optimal_loss(0.1)):.0f} rounds to 1e-4")


def reshuffling() -> None:
    """Logistic regression, 4 workers with different labels, equal step sizes, one seed."""
    common, optimum = {**CONVEX, "l2": 0.05, "batch_size": 25}, optimal_loss(0.05)
    variants: list[Settings] = [
        {"shifts": "none", "sampling": "with-replacement"},
        {"shifts": "none"},
        {"shifts": "per-worker", "sampling": "with-replacement"},
        {"shifts": "per-worker"},
        {"shifts": "per-batch"},
    ]
    results = compare("diana-rr", 4, 3000, variants, common, seeds=[0])
    for variant, traces in zip(variants, results, strict=True):
        print(f"  diana-rr {variant}: error {late_loss(traces, optimum):.1e}")
    variants = [{"server_step_size": size} for size in (1.5, 0.15)]
    results = compare("nastya", 4, 600, variants, {**common, "cohort": 1}, seeds=[0])
    for variant, traces in zip(variants, results, strict=True):
        print(f"  nastya, one worker an epoch, {variant}: error {late_loss(traces, optimum):.1e}")


def byzantine() -> None:
    """Logistic regression; 5 of 20 workers attack, and 4 are sampled; one seed."""
    common = {**CONVEX, "split": "shared", "l2": 0.05, "batch_size": 150, "byzantine": 5}
    variants = [{"clipping": multiple} for multiple in (0, 0.1, 1, 10)]
    results = compare("byz-vr-marina-pp", 20, 1500, variants, common, seeds=[0])
    for variant, traces in zip(variants, results, strict=True):
        print(f"  {variant}: error {late_loss(traces, optimal_loss(0.05)):.1e}")


def lora() -> None:
    """Logistic regression, rank 2, 4 workers, 60 links."""
    variants = [{"redraw": True}, {"redraw": False}]
    results = compare("rac-lora", 4, 60, across(variants, LOGISTIC_STEPS), {"model": "logistic"})
    print_tuned(variants, LOGISTIC_STEPS, [late_loss(traces) for traces in results], "loss at 60:")


SECTIONS = {
    section.__name__: section
    for section in (loscar, coding, napts, proxskip, reshuffling, byzantine, lora)
}

if __name__ == "__main__":
    chosen = sys.argv[1:] or list(SECTIONS)
    if not set(chosen) <= set(SECTIONS):
        sys.exit(f"the sections are {', '.join(SECTIONS)}")
    for name in chosen:
        print(f"{name}: {SECTIONS[name].__doc__}", flush=True)
        SECTIONS[name]()
