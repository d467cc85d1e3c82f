"""What a model remembers of the data that it has trained on, so as never to validate on it."""

from dataclasses import dataclass, replace

from ..core.serialization import saved_as

_MAX_REMEMBERED = 1000  # A loop of short calls may bring new data for ever.


@dataclass(frozen=True)
class Split:
    """Some data, known by a hash of its inputs, and the rows that were held out of it.

    ``order`` is all else that decides which rows make up that ``share``.
    """

    data: str = saved_as("data")
    share: float = saved_as("share", 0.0)
    order: str = saved_as("order", "")


@dataclass(frozen=True)
class SeenRows:
    """The data that a model has trained on, but for the rows that every call has held out.

    ``validated`` stands for the rows of the last validation: those held out, or else all.
    """

    trained: list[Split] = saved_as("trained", default_factory=list)
    validated: Split | None = saved_as("validated", None)

    @property
    def has_trained_on_validation(self) -> bool:
        """Whether any call, before it or since, has trained on rows of the last validation."""
        return self.validated is not None and self.has_trained_on(self.validated)

    def has_trained_on(self, rows: Split) -> bool:
        """Return whether it has trained on any of the rows held out, or else on any at all."""
        earlier = self.split_of(rows.data)
        return earlier is not None and not (rows.share and rows == earlier)

    def split_of(self, data: str) -> Split | None:
        return next((each for each in self.trained if each.data == data), None)

    def after(self, *splits: Split) -> "SeenRows":
        """Return the record after training on these. Two unlike splits leave no row unseen."""
        trained = {each.data: each for each in self.trained}
        for each in splits:
            trained[each.data] = each if trained.pop(each.data, each) == each else Split(each.data)
        return replace(self, trained=list(trained.values())[-_MAX_REMEMBERED:])
