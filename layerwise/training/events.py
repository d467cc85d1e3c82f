"""The points at which a stage hands control to its run."""

from enum import Enum, auto


class Event(Enum):
    """What has just happened in a stage. At each event, the run can be saved."""

    BATCH_DONE = auto()
    PAUSE = auto()  # In work that changes nothing until it is complete, such as validation.
    ROW_ADDED = auto()  # To the history. The stage ends if ``stop_requested`` is now set.
    EPOCH_DONE = auto()
    STAGE_DONE = auto()
    FAILING = auto()  # An error is about to end the run, which is still whole.
