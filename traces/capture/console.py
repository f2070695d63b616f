"""Messages to whoever runs the job. They share its standard error, so they name their sender."""

import sys


def say(message: str) -> None:
    print(f"cc-testbed: {message}", file=sys.stderr)
