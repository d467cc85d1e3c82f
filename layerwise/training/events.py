"""The points at which a stage hands control to its run."""

from enum import Enum, auto


class Event(Enum):
    """What has just happened in a stage. At each event, the run can be saved."""

    BATCH_DONE = auto()
    PAUSE = auto()  # A step of work that changes nothing until it ends, such as validation.
    ROW_ADDED = auto()  # The history has a new row. Set ``stop_requested`` to end the stage.
    EPOCH_DONE = auto()
    STAGE_DONE = auto()
    FAILING = auto()  # An error is about to end the run, which can still be saved.
