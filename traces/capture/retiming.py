"""Give the pieces of a timeline the graphs that their profile shows.

That can take a third of the time profiled, so another process does it while the job trains on.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

from traces.activity import rank_activity
from traces.capture.labels import Event, Facts, LabelledProfile, label_of
from traces.capture.timeline import Piece
from traces.graph import Node, TraceError

UNSEEN_NOTE = "Operations of the job's other threads start with the operation before them."
STREAM_NOTE_START = "Waits between streams"
IDS_PER_PIECE = 1 << 24

_PROGRAM = (
    "import os, sys; os.nice(19); sys.path.append(sys.argv[1]); "
    "from traces.capture.retiming import main; main()"
)


def start(request: IO[bytes], rank_file: IO[bytes]) -> "subprocess.Popen[bytes]":
    """Begin to add the records of a finished `ProfileRun` to the rank's file."""
    command = [sys.executable, "-I", "-S", "-c", _PROGRAM, str(Path(__file__).parents[2])]
    # In a session of its own, it finishes even if the job is interrupted.
    return subprocess.Popen(command, stdin=request, stdout=rank_file, start_new_session=True)


def main() -> None:
    profile, _, request = sys.stdin.buffer.read().decode("utf-8", "replace").rpartition("\n")
    records: list[dict[str, Any]]
    try:
        # The profiler copies names into its strings unescaped.
        events = json.loads(profile, strict=False)["traceEvents"]
        pieces, notes = retime(events, **json.loads(request))
        records = [{"profiled": pieces}, *({"note": note} for note in dict.fromkeys(notes))]
    except TraceError as error:
        records = [{"refusal": str(error)}]
    # One call, as the job writes to the same file.
    lines = "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records)
    os.write(sys.stdout.fileno(), lines.encode())
    sys.exit("refusal" in records[0])


def retime(
    events: list[Event],
    pieces: Sequence[Piece | None],
    facts: Sequence[Facts],
    on_gpu: bool,
    has_other_threads: bool,
) -> tuple[list[Piece], list[str]]:
    """Rebuild each piece from its step of the profile. Operations and marks keep their ids."""
    operations = {
        entry["id"]: entry for piece in pieces for entry in piece or () if "channel" in entry
    }
    profile = LabelledProfile(events, facts, operations, has_other_threads)
    if on_gpu and not profile.saw_cuda:
        raise TraceError(
            "the profiler saw nothing of the GPU; check that torch.profiler records CUDA activity "
            "here, and that no other profiler, such as Nsight, is attached"
        )
    by_label = {label_of(id_): entry for id_, entry in operations.items()}
    labelled = {label: Node("barrier", name=label) for label in [*by_label, *profile.waits]}
    activity = rank_activity(profile.events, rank=0, world_size=1, labelled=labelled)
    # Its other notes, and its advice, are for those who import a profile.
    notes = profile.notes + [
        note.partition(".")[0] + "."
        for note in activity.notes
        if note.startswith(STREAM_NOTE_START)
    ]
    ids: dict[int, int] = {}  # by position in the activity's nodes
    awaited: set[int] = set()
    rebuilt = []
    for piece, step in zip(pieces, _steps(activity.nodes), strict=False):
        if piece is None:
            continue
        entries = []
        for position, node in step:
            new_id = -piece[-1]["id"] * IDS_PER_PIECE - position - 1  # the timeline's count up
            if node.op == "iteration_end":
                entry = {"op": "mark", "id": piece[-1]["id"]}
            elif node.op == "compute":
                entry = {"op": "compute", "id": new_id, "duration_ns": node.duration_ns}
            else:
                entry = dict(by_label.get(node.name) or {"op": "mark", "id": new_id})
            ids[position] = entry["id"]
            after = [at for at in node.after if at in ids]
            entry["after"] = [ids[at] for at in after] + profile.waits.get(node.name, [])
            if all(at < step[0][0] for at in after):
                entry["after"] += piece[-1]["since"]
            entries.append(entry)
        if _restore_unseen(entries, piece):
            notes.append(UNSEEN_NOTE)
        awaited.update(piece[-1]["awaited"])
        _settle_end(entries, piece, awaited)
        rebuilt.append(entries)
    return rebuilt, notes


def _restore_unseen(entries: Piece, piece: Piece) -> bool:
    """Put back the operations of threads that the profiler does not follow, in launch order."""
    seen = {entry["id"]: entry for entry in entries}
    operations = [entry for entry in piece if "channel" in entry]
    previous = None
    for entry in operations:
        if entry["id"] in seen:
            previous = seen[entry["id"]]
            continue
        position = entries.index(previous) + 1 if previous else 0
        previous = {**entry, "after": previous["after"] if previous else piece[-1]["since"]}
        entries.insert(position, previous)
    return any(entry["id"] not in seen for entry in operations)


def _steps(nodes: Sequence[Node]) -> Iterator[list[tuple[int, Node]]]:
    step = []
    for position, node in enumerate(nodes):
        step.append((position, node))
        if node.op == "iteration_end":
            yield step
            step = []


def _settle_end(entries: Piece, piece: Piece, awaited: set[int]) -> None:
    """A profile shows what happened to end in time. The hooks saw what the job waits for."""
    end = entries[-1]
    running = {entry["id"]: entry for entry in entries if "channel" in entry}
    after = piece[-1]["awaited"][:]
    for id_ in end["after"]:
        after += running[id_]["after"] if id_ in running and id_ not in awaited else [id_]
    end["after"] = after
