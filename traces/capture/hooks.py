"""Where capture meets torch: it sees each operation start, and each wait for one.

DDP launches its collectives from C++, so launches are taken from the dispatcher. The job gets
torch's own `Work` objects back, never stand-ins, and waits are seen where they are made.
"""

import functools
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data.dataloader import _BaseDataLoaderIter

from traces.capture import gpu
from traces.capture.cuda_graphs import CudaGraphs
from traces.capture.operators import OPERATORS, Operator, entry_for, tensors_in
from traces.capture.patching import calling_frame, never_compiled, patch, watch_sleep
from traces.capture.profile_run import NO_SPAN, Span
from traces.capture.profiled import ProfiledRecorder
from traces.capture.recorder import BUCKET_REBUILD, WORLD_CHANNEL
from traces.capture.timeline import Entry
from traces.graph import POINT_TO_POINT

# Polls of an unfinished operation that follow this closely are a busy wait, not compute.
LONGEST_SPIN_NS = 200_000

_BELOW_HOOK = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
_META = torch._C.DispatchKey.Meta
_queue_callback = torch.autograd.Variable._execution_engine.queue_callback
_storage_of = vars(torch._C)["_storage_address"]
_AUTOGRAD_MODULES = ("torch.autograd", "torch.autograd.graph")
_WORK_MODULE = "torch.distributed.distributed_c10d"  # hands the job a work to wait for
# Their C++ helpers wait for what they launch before they return.
_BLOCKING_MODULES = ("torch.nn.parallel.distributed", "torch.distributed.utils")


def _blocks_host(entry: Entry) -> bool:
    """Whether a wait for a recorded operation holds up the host, and not just a stream."""
    return "id" in entry and entry.get("via") not in ("nccl", "local")


class _ThreadState(threading.local):
    muted = False  # set on threads whose messages a helper records itself
    callback_of: Entry | None = None  # set while a future's callback runs
    latest_work: Any = None  # keeps the Python object alive until the caller has it
    failed_poll: tuple[Entry, int] | None = None  # the operation, and the span's length then
    spin: Span = NO_SPAN  # from the first of the failed polls


class Hooks:
    """Feeds a recorder from construction until `remove`."""

    def __init__(self, recorder: ProfiledRecorder) -> None:
        self.recorder = recorder
        self.thread = _ThreadState()
        self._groups: dict[str, tuple[str, list[int]]] = {}
        self._members: dict[str, list[int]] = {}
        self._handles: WeakKeyDictionary[Any, Entry] = WeakKeyDictionary()  # works and futures
        self._outputs: dict[int, Entry] = {}  # by storage, as functional collectives are awaited
        self._backward: list[Entry] = []  # what DDP waits for when the backward pass ends
        self._waiting: list[Entry] = []  # one for each thread that is blocked
        self._optimizers: WeakKeyDictionary[Any, int] = WeakKeyDictionary()
        with ExitStack() as undo:
            self._hook_operators(undo)
            for owner, name, hook in (
                (dist.Work, "wait", self._wait),
                (dist.Work, "is_completed", self._poll),
                (dist.Work, "get_future", self._get_future),
                (torch._C.Future, "then", self._then),
                (torch._C.Future, "done", self._poll),
                (torch._C.Future, "wait", self._wait),
            ):
                patch(undo, owner, name, functools.partial(self._if_tracked, hook))
            patch(undo, _BaseDataLoaderIter, "__next__", self._load)
            self._graphs = CudaGraphs(undo, recorder)
            watch_sleep(undo, self._slept)
            undo.enter_context(register_optimizer_step_post_hook(self._optimizer_hook()))
            self.remove = undo.pop_all().close

    def channel(self, group: Any) -> tuple[str, list[int]]:
        """A name for the process group that all its members agree on, and their global ranks."""
        name = group.group_name
        if name not in self._groups:
            members = dist.get_process_group_ranks(group)
            channel = WORLD_CHANNEL if group is dist.group.WORLD else f"{name}@{min(members)}"
            self._groups[name] = channel, members
            self._members[channel] = members
            self.recorder.declare_group(channel, members)
        return self._groups[name]

    def entry_of(self, handle: Any) -> Entry:
        """The operation behind a work or a future; empty if capture did not see it start."""
        return self._handles.get(handle, {})

    def waited(self, handle: Any) -> None:
        """A wait has returned; the time since the last event went on it."""
        entry = self.entry_of(handle)
        self.thread.latest_work = self.thread.failed_poll = None
        if entry.get("op") == "recv" and "peer" not in entry:
            peer = self._members[entry["channel"]][handle._source_rank()]
            self.recorder.found_source(entry, peer)
        self.recorder.waited(entry)

    def safely(self, action: Callable[..., Any], *args: Any) -> Any:
        if self.recorder.closed or self.thread.muted:
            return None
        try:
            return action(*args)
        except Exception as error:
            self.recorder.give_up(error)
            return None

    def _hook_operators(self, undo: ExitStack) -> None:
        c10d = torch.library.Library("c10d", "IMPL")
        functional = torch.library.Library("_c10d_functional", "IMPL")
        undo.callback(c10d._destroy)
        undo.callback(functional._destroy)
        for name, operator in OPERATORS.items():
            if overloads := getattr(torch.ops.c10d, name, None):
                kernel = self._kernel(overloads.default, operator)
                c10d.impl(name, kernel, "BackendSelect", with_keyset=True)
        wait_tensor = torch.ops._c10d_functional.wait_tensor.default

        @never_compiled
        def wait_kernel(keys: Any, tensor: torch.Tensor) -> Any:
            call = functools.partial(wait_tensor.redispatch, keys & _BELOW_HOOK, tensor)
            entry = self.safely(self._producer, tensor)
            if not entry:
                return call()
            result = self._blocking(call, entry)
            self.recorder.waited(entry)
            return result

        functional.impl("wait_tensor", wait_kernel, "BackendSelect", with_keyset=True)

    def _kernel(self, overload: Any, operator: Operator) -> Callable[..., Any]:
        names = [argument.name for argument in overload._schema.arguments]
        blocks = not overload._schema.returns  # with no work to wait for, as monitored_barrier

        @never_compiled
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            arguments = dict(zip(names, args, strict=False), **kwargs)
            # Meta tensors mean that a compiler is working out shapes.
            entry = not keys.has(_META) and self.safely(self._launch, operator, arguments, keys)
            span = self.recorder.span(call=entry.get("id") if entry else None, blocks=blocks)
            try:
                result = overload.redispatch(keys & _BELOW_HOOK, *args, **kwargs)
            finally:
                span.close()
            if entry:
                self.safely(self._track, entry, args[0], result, calling_frame())
            return result

        return kernel

    def _launch(self, operator: Operator, arguments: dict[str, Any], keys: Any) -> Entry:
        group = dist.ProcessGroup.unbox(arguments["process_group"])
        channel, members = self.channel(group)
        entry = entry_for(operator, arguments, members)
        entry["channel"] = channel
        if via := gpu.route(keys, group, operator.op):
            entry["via"] = via
        if not self._graphs.recording():
            self.recorder.launch(entry, self.thread.callback_of)
        return entry

    def _track(self, entry: Entry, outputs: Any, result: Any, caller: FrameType | None) -> None:
        """Work out where the wait for a new operation will show."""
        boxed = result[-1] if isinstance(result, tuple) else result
        # NCCL returns no work for a call on the current stream, nor for one in a batch.
        work = None if boxed is None else dist.Work.unbox(boxed)
        batched = work is None and entry["op"] in POINT_TO_POINT
        if recording := self._graphs.recording():
            recording.add(entry, batched)
            return
        for tensor in tensors_in(outputs):
            if not tensor.is_sparse:
                self._outputs[_storage_of(tensor)] = entry
        module = caller.f_globals.get("__name__") if caller else _AUTOGRAD_MODULES[0]
        timeline = self.recorder.timeline
        if batched:
            self.recorder.join_by_mark(entry)
        elif work is None or module in _BLOCKING_MODULES:
            if caller and caller.f_code.co_name == "_pre_forward":
                entry["name"] = BUCKET_REBUILD
            self.recorder.skip_time()
            self.recorder.join(entry)
            if work is not None and self.recorder.is_profiling and _blocks_host(entry):
                with suppress(RuntimeError):  # the caller's own wait raises it again
                    self._blocking(work.wait, entry)
            return
        elif module in _AUTOGRAD_MODULES:
            self._join_after_backward(entry)
        else:
            self.thread.latest_work = work
            self._handles[work] = entry
            if module == _WORK_MODULE and timeline.clock.is_own_thread:
                timeline.expect_wait(entry, observed=True)
        timeline.skip_launch()

    def _producer(self, tensor: torch.Tensor) -> Entry | None:
        self.thread.latest_work = None
        if tensor.is_sparse or self._graphs.recording():
            return None
        return self._outputs.pop(_storage_of(tensor), None)

    def _join_after_backward(self, entry: Entry) -> None:
        """DDP blocks in a final autograd callback, which it queues after the one queued here."""
        if torch._C._current_graph_task_id() >= 0:
            self._backward.append(entry)
            _queue_callback(self._backward_ended)

    @never_compiled
    def _backward_ended(self) -> None:
        # Reentrant checkpointing runs inner backward passes, from within a node of the outer.
        if self._backward and torch._C._current_autograd_node() is None:
            ids = [entry["id"] for entry in self._backward if _blocks_host(entry)]
            self._join_backward()
            span = self.recorder.span(wait=ids, blocks=True) if ids else NO_SPAN
            _queue_callback(functools.partial(self._backward_waited, span))

    @never_compiled
    def _backward_waited(self, span: Span) -> None:
        span.close()
        self.recorder.count_time()

    def _join_backward(self) -> None:
        entries, self._backward = self._backward, []
        if entries:
            self.recorder.join(*entries)

    def _if_tracked(self, hook: Callable[..., Any], call: Callable[[], Any], handle: Any) -> Any:
        entry = self.safely(self.entry_of, handle)
        # What a callback waits for holds up its chain, not the program.
        return hook(call, handle, entry) if entry and not self.thread.callback_of else call()

    def _wait(self, call: Callable[[], Any], handle: Any, entry: Entry) -> Any:
        result = self._blocking(call, entry)
        self.safely(self.waited, handle)
        return result

    def _blocking(self, call: Callable[[], Any], entry: Entry) -> Any:
        self.recorder.count_time()
        self.recorder.timeline.expect_wait(entry, observed=False)  # it may time out
        self._waiting.append(entry)
        span = self.recorder.span(wait=[entry.get("id", -1)], blocks=_blocks_host(entry))
        try:
            return call()
        finally:
            span.close()
            self._waiting.pop()

    def _poll(self, call: Callable[[], Any], handle: Any, entry: Entry) -> Any:
        completed = call()
        timeline, thread = self.recorder.timeline, self.thread
        self.recorder.count_time()
        timeline.expect_wait(entry, observed=False)  # the job may block between its polls
        polled, span_ns = thread.failed_poll or (None, 0)
        if polled is entry and 0 <= timeline.span_ns - span_ns < LONGEST_SPIN_NS:
            timeline.span_ns = span_ns
        else:
            thread.spin.close()
            thread.spin = self.recorder.span()
        thread.failed_poll = None if completed else (entry, timeline.span_ns)
        if completed:
            # NCCL's futures are done as soon as the operation is on its stream.
            blocks = isinstance(handle, dist.Work) or _blocks_host(entry)
            thread.spin.close(wait=[entry.get("id", -1)], blocks=blocks)
            self.recorder.waited(entry)
        return completed

    def _get_future(self, call: Callable[[], Any], work: Any, entry: Entry) -> Any:
        future = call()
        self._handles[future] = entry
        self.recorder.timeline.expect_wait(entry, observed=False)
        # This is how a DDP communication hook hands over its operation.
        self.safely(self._join_after_backward, entry)
        return future

    def _then(self, call: "functools.partial[Any]", future: Any, entry: Entry) -> Any:
        def in_chain(finished: Any) -> Any:
            outer, self.thread.callback_of = self.thread.callback_of, entry
            try:
                return call.args[1](finished)
            finally:
                self.thread.callback_of = outer

        chained = call.func(future, in_chain)
        self._handles[chained] = entry
        return chained

    def _slept(self, seconds: float) -> None:
        """A sleep stands for work, unless the job is watching for a message meanwhile."""
        watching = self.thread.failed_poll or self._waiting
        timeline, slept_ns = self.recorder.timeline, round(float(seconds) * 1e9)
        if timeline.clock.is_own_thread:
            timeline.clock.excuse(slept_ns)
            if timeline.counts_blocking and not watching:
                self.recorder.add_compute(slept_ns, "time.sleep")

    def _load(self, call: Callable[[], Any], batches: Any) -> Any:
        # While another thread loads, the program may be waiting for the network.
        if not self.recorder.timeline.clock.is_own_thread:
            return call()
        self.recorder.count_time()
        batch = call()
        self.recorder.count_time(loading=True)
        return batch

    def _optimizer_hook(self) -> Callable[..., Any]:
        @never_compiled
        def stepped(optimizer: Any, args: Any, kwargs: Any) -> None:
            self.safely(self._optimizer_stepped, optimizer, calling_frame())
            if self.recorder.closed and self.recorder.is_profiling:
                self.recorder.close()  # it failed where the profiler could not be stopped

        return stepped

    def _optimizer_stepped(self, optimizer: Any, step: FrameType) -> None:
        outer = step.f_back
        while outer:
            if outer.f_code is step.f_code:  # a wrapper or a subclass is still in its own step
                return
            outer = outer.f_back
        if torch._C._current_graph_task_id() < 0:  # in case an inner backward pass was the last
            self._join_backward()
        # An optimiser made anew for each iteration takes the number of the one that has gone.
        if optimizer not in self._optimizers:
            taken = set(self._optimizers.values())
            self._optimizers[optimizer] = min(set(range(len(taken) + 1)) - taken)
        if recording := self._graphs.recording():
            recording.optimizers.append(self._optimizers[optimizer])
        else:
            self.recorder.optimizer_stepped(self._optimizers[optimizer])
