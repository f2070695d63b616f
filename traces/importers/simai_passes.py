"""The order in which a rank runs the rows of a SimAI workload."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from traces.graph import Node, TraceError

FIRST_ROW_OF_MICROBATCH = "embedding_layer"
ACTIVATIONS, GRADIENTS = 0, 1  # tags


@dataclass(frozen=True)
class Pass:
    compute_ns: int
    collective: Node | None
    written_bytes: int


@dataclass(frozen=True)
class Layer:
    name: str
    forward: Pass
    input_gradient: Pass
    weight_gradient: Pass
    update_ns: int
    recomputed: Sequence[Pass] = ()  # forward passes that its backward pass repeats first


@dataclass(frozen=True)
class Pipeline:
    stages: int
    chunks: int  # of the model on each stage
    microbatches: int
    message_bytes: int
    trains: bool  # and so has a backward pass


class Program:
    """A rank's nodes, written in the order in which it runs them."""

    def __init__(self, overlaps_input_gradients: bool) -> None:
        self._overlaps_input_gradients = overlaps_input_gradients
        self._nodes: list[Node] = []
        self._last: tuple[int, ...] = ()  # what the next node waits for
        self._background: list[int] = []  # what only the iteration's end waits for

    def forward(self, layers: Sequence[Layer]) -> None:
        for layer in layers:
            self._run(layer.forward)

    def backward(self, layers: Sequence[Layer]) -> None:
        for layer in reversed(layers):
            for again in layer.recomputed:
                self._run(again)
            self._compute(layer.input_gradient)
            exchanged = self._start(layer.input_gradient.collective)
            if not self._overlaps_input_gradients:
                self._wait(exchanged)
            self._weight_gradient(layer)
            if self._overlaps_input_gradients:
                self._wait(exchanged)

    def data_parallel(self, layers: Sequence[Layer], last_bottom: int | None) -> None:
        """In a DLRM, the first row's exchanges run beside the rows up to `last_bottom`."""
        first = layers[0]
        exchanged: tuple[int, ...] = ()
        for position, layer in enumerate(layers):
            self._compute(layer.forward)
            exchanged += self._start(layer.forward.collective)
            if last_bottom is None or position >= last_bottom:
                self._wait(exchanged)
                exchanged = ()
        for position in range(len(layers) - 1, 0, -1):
            self._weight_gradient(layers[position])
            self._run(layers[position].input_gradient)
            if position - 1 == last_bottom:
                exchanged = self._start(first.input_gradient.collective)
        self._weight_gradient(first)  # nothing needs its input gradient
        self._wait(exchanged)

    def stage(self, layers: Sequence[Layer], pipeline: Pipeline, stage: int) -> None:
        """Run one stage of a pipeline. A peer is a stage, not yet a rank."""
        starts = _microbatch_starts(layers, pipeline.microbatches)
        chunks = [_split(layers[start:end], pipeline.chunks) for start, end in pairwise(starts)]
        before, after = (stage - 1) % pipeline.stages, (stage + 1) % pipeline.stages
        self.forward(layers[: starts[0]])
        for tag, microbatch, chunk in _one_forward_one_backward(pipeline, stage):
            is_first = (stage, chunk) == (0, 0)
            is_last = (stage, chunk) == (pipeline.stages - 1, pipeline.chunks - 1)
            ends = [None if is_first else before, None if is_last else after]
            source, target = ends if tag == ACTIVATIONS else ends[::-1]
            message = Node("recv", size_bytes=pipeline.message_bytes, tag=tag)
            if source is not None:  # posted at once, so that no send blocks
                self._last += self._add(replace(message, peer=source), ())
            (self.forward if tag == ACTIVATIONS else self.backward)(chunks[microbatch][chunk])
            if target is not None:
                self._background += self._start(replace(message, op="send", peer=target))
        self.forward(layers[starts[-1] :])
        if pipeline.trains:
            self.backward([*layers[: starts[0]], *layers[starts[-1] :]])

    def finish(self) -> tuple[Node, ...]:
        return (*self._nodes, Node("iteration_end", (*self._background, *self._last)))

    def _weight_gradient(self, layer: Layer) -> None:
        self._compute(layer.weight_gradient)
        if reduced := self._start(layer.weight_gradient.collective):
            update = Node("compute", duration_ns=layer.update_ns, name="update")
            self._background += self._add(update, reduced)

    def _run(self, one: Pass) -> None:
        self._compute(one)
        self._wait(self._start(one.collective))

    def _compute(self, one: Pass) -> None:
        self._last = self._add(Node("compute", duration_ns=one.compute_ns), self._last)

    def _start(self, node: Node | None) -> tuple[int, ...]:
        return self._add(node, self._last) if node else ()

    def _wait(self, started: tuple[int, ...]) -> None:
        implied = {earlier for position in started for earlier in self._nodes[position].after}
        self._last = (*(position for position in self._last if position not in implied), *started)

    def _add(self, node: Node, after: tuple[int, ...]) -> tuple[int, ...]:
        if node.op == "compute" and not node.duration_ns:
            return after
        self._nodes.append(replace(node, after=after))
        return (len(self._nodes) - 1,)


def _microbatch_starts(layers: Sequence[Layer], count: int) -> list[int]:
    """Where each microbatch's rows start, and the last one's end. The others run once a step."""
    names = [layer.name for layer in layers]
    uses = Counter(names)
    markers = [FIRST_ROW_OF_MICROBATCH, *(names if count > 1 else ())]
    marker = next((name for name in markers if uses[name] == count), None)
    if marker is None:
        if len(layers) % count:
            raise TraceError(f"its rows do not repeat {count} times; correct `ga`")
        return list(range(0, len(layers) + 1, len(layers) // count))
    starts = [position for position, name in enumerate(names) if name == marker]
    return [*starts, 2 * starts[-1] - starts[-2] if count > 1 else len(layers)]


def _split(layers: Sequence[Layer], count: int) -> list[Sequence[Layer]]:
    """Equal runs of rows. The few left over are the embedding and the output, at either end."""
    length, extra = divmod(len(layers), count)
    cuts = [(extra + 1) // 2 + length * chunk for chunk in range(1, count)]
    return [layers[start:end] for start, end in pairwise([0, *cuts, len(layers)])]


def _one_forward_one_backward(pipeline: Pipeline, stage: int) -> Iterator[tuple[int, int, int]]:
    """The tag, microbatch and chunk of each pass (Narayanan et al., SC 2021, section 2.2)."""
    stages, chunks = pipeline.stages, pipeline.chunks
    # Microbatches go in whole rounds of one per stage; those that fill the last are skipped.
    forward = [
        (ACTIVATIONS, first + offset, chunk)
        for first in range(0, pipeline.microbatches, stages)
        for chunk in range(chunks)
        for offset in range(stages)
    ]
    backward = [(GRADIENTS, microbatch, chunks - 1 - chunk) for _, microbatch, chunk in forward]
    later = stages - 1 - stage
    lead = min(len(forward), later if chunks == 1 else 2 * later + (chunks - 1) * stages)
    alternating = [step for pair in zip(forward[lead:], backward, strict=False) for step in pair]
    steps = forward[:lead] + alternating + backward[len(backward) - lead :]
    steps = steps if pipeline.trains else forward
    return (step for step in steps if step[1] < pipeline.microbatches)
