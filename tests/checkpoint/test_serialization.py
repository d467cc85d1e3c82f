import dataclasses
import json
from pathlib import Path

import pytest

from layerwise.checkpoint import container
from layerwise.checkpoint.saved_run import SavedRun
from layerwise.core.serialization import from_plain, saved_as, to_plain

RELEASED = Path(__file__).parents[1] / "fixtures" / "formats" / str(container.VERSION)


@dataclasses.dataclass
class Before:
    count: int = saved_as("updates")
    rates: list[float] | None = saved_as("ratios", None)


@dataclasses.dataclass
class After:
    steps: int = saved_as("updates")
    shares: list[float] | None = saved_as("ratios", None)


def test_renaming_a_field_changes_no_key():
    assert to_plain(Before(3, [0.5])) == {"updates": 3, "ratios": [0.5]}
    assert from_plain(After, to_plain(Before(3, [0.5]))) == After(3, [0.5])


def test_a_field_without_a_key_cannot_be_saved():
    with pytest.raises(KeyError):
        to_plain(dataclasses.make_dataclass("Unkeyed", [("count", int)])(1))


@pytest.mark.parametrize(
    "plain", [{"updates": -1}, {"updates": True}, {"updates": 1.0}, {"updates": 1, "ratios": ["1"]}]
)
def test_a_value_of_the_wrong_type_is_refused_by_its_key(plain):
    with pytest.raises(ValueError, match=list(plain)[-1]):
        from_plain(After, plain)


@pytest.mark.parametrize("name", ["progress.pkl", "finished.pkl", "weighted.pkl"])
def test_a_released_run_is_written_again_under_the_same_keys(name):
    with (RELEASED / name).open("rb") as file:
        run = container.Reader(file).contents()[0]["run"]
    assert json.dumps(to_plain(SavedRun.from_dict(run))) == json.dumps(run)
