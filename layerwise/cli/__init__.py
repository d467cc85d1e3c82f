"""The command ``layerwise``. A failure is one line on stderr, and a status that is not 0."""

import os
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from ..errors import Error
from ..units import printable
from .arguments import UsageError, parser


def main(arguments: Sequence[str] | None = None) -> int:
    with warnings.catch_warnings():
        warnings.showwarning = _show_warning
        try:
            given = parser().parse_args(arguments)
            given.command(given)
            sys.stdout.flush()
        except BrokenPipeError:  # As under ``| head``. Python would complain again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            return 141
        except KeyboardInterrupt:
            _say("interrupted")
            return 130
        except (Error, OSError, MemoryError) as error:
            _say(f"error: {str(error) or 'out of memory'}")
            return 2 if isinstance(error, UsageError) else 1
    return 0


def _say(text: str) -> None:
    print("layerwise:", printable(" ".join(text.splitlines())), file=sys.stderr)


def _show_warning(message: Warning | str, *where: Any, **more: Any) -> None:
    _say(f"warning: {message}")
