"""The ``layerwise`` command. A failure prints one line on stderr, and gives a nonzero status."""

import os
import sys
import warnings
from collections.abc import Sequence

from ..core.errors import Error
from ..core.units import printable
from .arguments import UsageError, parser
from .tables import with_flags


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command line, and return the exit status: 0 unless it failed."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say(f"warning: {message}")
        try:
            given = parser().parse_args(arguments)
            given.command(given)
            sys.stdout.flush()
        except BrokenPipeError:  # As under ``| head``. Python would complain again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except KeyboardInterrupt as stop:
            _say(". ".join(["interrupted", *map(str, stop.args)]))
            return 130
        except (Error, OSError, MemoryError) as error:
            _say(f"error: {str(error) or 'out of memory'}")
            return 2 if isinstance(error, UsageError) else 1
    return 0


def _say(text: str) -> None:
    print("layerwise:", printable(with_flags(" ".join(text.splitlines()))), file=sys.stderr)
