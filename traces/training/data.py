"""Real classification data, and its division among workers."""

from dataclasses import dataclass
from fileinput import hook_compressed
from io import BytesIO
from math import ceil
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from traces.graph import TraceError
from traces.training.options import Options
from traces.training.randomness import stream

HELD_OUT_SHARE = 0.165  # leaves 1,500 of the digits to train on
MAX_DENSE_VALUES = 1 << 29  # 2 GiB of float32

Examples = tuple[NDArray[np.floating], NDArray[np.integer]]


@dataclass(frozen=True)
class Dataset:
    """Shuffled examples: rows of features, or images as (channel, row, column)."""

    inputs: Tensor
    labels: Tensor
    training_size: int  # the examples after these are held out

    @property
    def classes(self) -> int:
        return int(self.labels.max()) + 1

    def batches(self, options: Options, share: int, shares: int, seed: int) -> Tensor:
        """One share's minibatches, as rows of example numbers.

        All shares have equally many, of equal size: a short last one wraps round to the start.
        """
        if shares > self.training_size:
            raise TraceError(f"{options.data} has too few examples for {shares} workers")
        order = stream(seed, "shares").permutation(self.training_size)
        if options.split == "by-label" and shares > 1:
            order = order[np.argsort(self.labels.numpy()[order], kind="stable")]
        parts = [order] * shares if options.split == "shared" else np.array_split(order, shares)
        size = min(options.batch_size, len(parts[0]))
        own = stream(seed, "batches", share).permutation(parts[share])
        return torch.from_numpy(np.resize(own, (ceil(len(parts[0]) / size), size)))


def load_data(options: Options) -> Dataset:
    """The order is the same for every seed, and so are the examples that metrics use."""
    match options.data:
        case "digits":
            inputs, labels = _digits()
        case "breast-cancer":
            inputs, labels = _breast_cancer()
        case "mnist" | "cifar10":
            inputs, labels = _torchvision(options.data, Path(options.data_dir).expanduser())
        case path:
            inputs, labels = _libsvm(path)
    order = stream(0, "examples").permutation(len(labels))
    return Dataset(
        torch.from_numpy(inputs[order]),
        torch.from_numpy(labels[order].astype(np.int64)),
        training_size=len(labels) - ceil(HELD_OUT_SHARE * len(labels)),
    )


def _digits() -> Examples:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return digits.images[:, None] / 16, digits.target


def _breast_cancer() -> Examples:
    from sklearn.datasets import load_breast_cancer

    inputs, labels = load_breast_cancer(return_X_y=True)
    return inputs / inputs.max(axis=0), labels


def _torchvision(name: str, folder: Path) -> Examples:
    try:
        from torchvision.datasets import CIFAR10, MNIST
    except (ImportError, RuntimeError):  # a build for another torch fails with the latter
        raise TraceError(
            f"data={name} needs torchvision: pip install torchvision, from the same index as torch"
        ) from None
    try:
        loaded = (MNIST if name == "mnist" else CIFAR10)(str(folder), train=True, download=True)
    except (OSError, RuntimeError) as error:
        raise TraceError(f"cannot get {name}; put a copy in {folder}: {error}") from None
    pixels = np.asarray(loaded.data).astype(np.float32) / 255
    images = pixels[:, None] if name == "mnist" else pixels.transpose(0, 3, 1, 2)
    return images, np.asarray(loaded.targets)


def _libsvm(path: str) -> Examples:
    from sklearn.datasets import load_svmlight_file

    try:
        with hook_compressed(Path(path).expanduser(), "r", encoding="utf-8-sig") as file:
            features, targets = load_svmlight_file(BytesIO(file.read().encode()), dtype=np.float32)
    except (ValueError, OSError, EOFError, OverflowError) as error:
        raise TraceError(
            f"{path}: not LIBSVM data, plain `label index:value ...` lines ({error!s:.100})"
        ) from None
    rows, columns = features.shape
    if rows * columns > MAX_DENSE_VALUES:
        raise TraceError(f"{path}: {rows} x {columns} values pass the limit of {MAX_DENSE_VALUES}")
    if not np.isfinite(features.data).all():
        raise TraceError(f"{path}: a feature is not a finite number")
    classes, labels = np.unique(targets, return_inverse=True)
    if len(classes) < 2:
        raise TraceError(f"{path}: needs examples of two or more classes, and has {len(classes)}")
    if not np.array_equal(classes, classes.round()):
        raise TraceError(f"{path}: the labels must be whole numbers, one for each class")
    return features.toarray(), labels
