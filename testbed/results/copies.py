"""Running from the copies of the inputs, when the files themselves may have changed or gone."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from testbed.results.inputs import FOLDER, Input, to_copies, write_copies
from testbed.results.naming import renamed_results, renamed_text
from testbed.results.tables import Results
from testbed.scenario.schema import Settings


@dataclass(frozen=True)
class Copies:
    """Inputs written out for one run, under names that its results must not keep."""

    inputs: Sequence[Input]
    folder: Path

    @property
    def path(self) -> Callable[[str], str]:
        return to_copies(self.inputs, self.folder)

    @property
    def as_inputs(self) -> tuple[Input, ...]:
        """The inputs as a run from the copies names them."""
        path = self.path
        return tuple(
            replace(
                each,
                source=path(each.source),
                imported_by=each.imported_by and path(each.imported_by),
            )
            for each in self.inputs
        )

    @property
    def _sources(self) -> dict[str, str]:
        return {str(self.folder / each.copy): each.source for each in self.inputs}

    def restored(self, text: str) -> str:
        """With the inputs' original names in place of their copies'."""
        return renamed_text(text, self._sources)

    def relabelled(self, results: Results, settings: Settings) -> Results:
        restored = renamed_results(results, self._sources)
        return replace(restored, settings=settings, inputs=tuple(self.inputs))


@contextmanager
def unpacked(inputs: Sequence[Input], within: Path | None = None) -> Iterator[Copies]:
    """Meanwhile, a controller's own modules are imported from their copies."""
    modules = [
        ".".join(Path(each.copy).with_suffix("").parts[1:]).removesuffix(".__init__")
        for each in inputs
        if each.imported_by
    ]
    originals = {name: sys.modules.pop(name) for name in modules if name in sys.modules}
    with TemporaryDirectory(dir=within) as scratch:
        write_copies(inputs, Path(scratch))
        search_path = sys.path[:]
        sys.path[:0] = [str(Path(scratch, FOLDER))] if modules else []
        try:
            yield Copies(inputs, Path(scratch))
        finally:
            sys.path[:] = search_path
            for name in modules:
                sys.modules.pop(name, None)
            sys.modules.update(originals)
