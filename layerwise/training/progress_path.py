"""The path to which a run saves. A run overwrites no file but the one that it wrote or resumed."""

import itertools
import logging
import os
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from ..checkpoint.atomic import Destination, rename, resolved
from ..checkpoint.opening import open_saved
from ..core.errors import CheckpointError, warn
from ..core.units import printable
from ..network.state import ModelState

logger = logging.getLogger("layerwise")

_MAX_NAME_BYTES = 255
_STAMP_BYTES = 64  # Our files end in a checksum, whether they are gzipped or not.


class ProgressPath:
    """Where a run saves. Links are followed once, so moving one later has no effect on the run."""

    def __init__(self, given: str) -> None:
        template = Path(os.path.expanduser(given))
        if "{}" in str(template.parent):
            raise CheckpointError(f"cannot write {given}: {{}} may stand only in the file's name.")
        self._folder, self._name = resolved(template.parent), template.name
        self.fixed = None if "{}" in template.name else Destination(template)
        self._stamp: bytes | None = None
        self._is_occupied = False

    def destination(self) -> Destination:
        """Return where a save would go now."""
        name = self._name.replace("{}", datetime.now().strftime("%Y%m%d-%H%M%S-%f"))
        return self.fixed or Destination(self._folder / name, family=self._name)

    def note_file(self, is_own: bool) -> None:
        """Remember the file that is there now, and whether this run may overwrite it."""
        self._stamp = self._current_stamp()
        self._is_occupied = bool(self._stamp) and not is_own

    @property
    def own_bytes(self) -> int:
        """The size of the file that the next save replaces."""
        has_own = self.fixed and self._stamp and not self._is_occupied
        return self.destination().path.stat().st_size if has_own else 0

    def was_replaced(self) -> bool:
        """Return whether someone else has written the file since this run last looked."""
        return self._current_stamp() not in (None, self._stamp)

    def _current_stamp(self) -> bytes | None:
        """Return the file's last bytes. Its times and inode may change while its content stays."""
        if not (self.fixed and os.path.isfile(self.fixed.path)):
            return None
        try:
            with self.fixed.path.open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - _STAMP_BYTES))
                return file.read()
        except OSError:  # Windows may refuse for a moment. A file that we never read is not ours.
            return self._stamp or b"unreadable"

    def make_way(self, model: ModelState) -> None:
        """Make sure that the next save destroys nothing.

        A file that was there before the run is moved aside. One that has come since stays, since
        its writer may still need it there, and this run takes another name.
        """
        if self.fixed and self.was_replaced():
            taken = self.fixed.path
            self.fixed = Destination(_unused_name(taken, "continued"))
            self.fixed.mode_from = taken
            self.note_file(is_own=True)
            warn(
                f"something else has written {taken}, and that file stays. This run now saves to "
                f"{self.fixed.path.name}; give that as save_progress to resume it."
            )
        elif self.fixed and self._is_occupied and self._current_stamp():
            self.fixed.mode_from = move_aside(self.fixed.path, model.history)
            self.note_file(is_own=True)


def move_aside(path: Path, history: Sequence[Mapping[str, Any]] = ()) -> Path:
    """Give a file an unused name, say so, and return its new path.

    Scripts for theanets give one path to each call that trains a model. So a finished run that is
    the start of this ``history`` is no surprise, and is only logged.
    """
    label, reason, is_expected = "unfinished", "is not a file that this version can read", False
    try:
        with open_saved(path, verify=False) as saved:
            if saved.run and not saved.run.progress.finished:
                reason = "holds an unfinished run, which resume=True would continue"
            else:
                label, reason = "earlier", f"holds a {'finished run' if saved.run else 'model'}"
                seconds = [
                    [row.get("seconds") for row in x] for x in (saved.model.history, history)
                ]
                is_expected = bool(saved.run) and seconds[0] == seconds[1][: len(seconds[0])]
    except CheckpointError:
        pass
    unused = _unused_name(path, label)
    try:
        rename(path, unused)
    except OSError as error:
        raise CheckpointError(f"cannot move {path} aside: {error.strerror or error}.") from error
    message = f"{path} {reason}. It was moved to {unused.name}."
    if is_expected:
        logger.info("%s", printable(message))
    else:
        warn(message)
    return unused


def _unused_name(path: Path, label: str) -> Path:
    """Return a free path such as ``NAME-label-1.pkl``. A name that would be too long is cut."""

    def numbered(number: int) -> Path:
        stem, dot, suffixes = path.name.partition(".")
        ending = f"-{label}-{number}{dot}{suffixes[-40:]}"
        while len(os.fsencode(stem + ending)) > _MAX_NAME_BYTES:
            stem = stem[:-1]
        return path.with_name(stem + ending)

    return next(name for name in map(numbered, itertools.count(1)) if not os.path.lexists(name))
