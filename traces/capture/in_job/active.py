"""The capture that is running in this process, which the helpers report to."""

from typing import TYPE_CHECKING

from traces.capture.records.lines import Description

if TYPE_CHECKING:
    from traces.capture.in_job.hooks import Hooks

hooks: "Hooks | None" = None
description = Description()  # what `describe` was told, perhaps before capture began
