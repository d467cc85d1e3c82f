"""What a model remembers of the data that it has trained on, so as never to validate on it."""

from collections.abc import Collection
from dataclasses import dataclass

from ..core.serialization import saved_as

_MAX_REMEMBERED = 1000  # A loop of short calls may bring new data for ever.
_MAX_SAMPLES, _LEAST_HITS = 8, 3


@dataclass(frozen=True)
class Split:
    """Some data, known by a hash of its inputs, and the rows that were held out of it.

    ``order`` is all else that decides which rows make up that ``share``. ``is_seen`` says that
    the rows have trained as a part of other data.
    """

    data: str = saved_as("data")
    share: float = saved_as("share", 0.0)
    order: str = saved_as("order", "")
    is_seen: bool = saved_as("is_seen", False)


@dataclass(frozen=True)
class Sample:
    """Hashes of a few of so many ``rows``, which show them in a slice or in another order."""

    rows: int = saved_as("rows")
    hashes: list[int] = saved_as("hashes")

    def covers(self, hashes: Collection[int]) -> bool:
        """Return whether most rows with these hashes seem to be among its ``rows``. A few may be,
        since real data has duplicates."""
        hits = len(set(hashes).intersection(self.hashes))
        return hits >= _LEAST_HITS and 2 * hits * self.rows >= len(hashes) * len(self.hashes)


@dataclass(frozen=True)
class SeenRows:
    """The data that a model has trained on, but for the rows that every call has held out.

    ``validated`` stands for the rows of the last validation: those held out, or else all.
    """

    trained: list[Split] = saved_as("trained", default_factory=list)
    validated: Split | None = saved_as("validated", None)
    samples: list[Sample] = saved_as("samples", default_factory=list)

    @property
    def has_trained_on_validation(self) -> bool:
        """Whether any call, before it or since, has trained on rows of the last validation."""
        return self.validated is not None and self.has_trained_on(self.validated)

    def has_trained_on(self, rows: Split) -> bool:
        """Return whether it has trained on any of the rows held out, or else on any at all."""
        earlier = self.split_of(rows.data)
        return rows.is_seen or (earlier is not None and not (rows.share and rows == earlier))

    def split_of(self, data: str) -> Split | None:
        return next((each for each in self.trained if each.data == data), None)

    def after(self, other: "SeenRows") -> "SeenRows":
        """Return the record with the other one added. Two unlike splits leave no row unseen."""
        trained = {each.data: each for each in self.trained}
        for each in other.trained:
            trained[each.data] = each if trained.pop(each.data, each) == each else Split(each.data)
        samples = [x for x in self.samples if x not in other.samples] + other.samples
        latest = list(trained.values())[-_MAX_REMEMBERED:]
        return SeenRows(latest, other.validated or self.validated, samples[-_MAX_SAMPLES:])
