"""The quick form of ``benchmarks.damaged_files``."""

import contextlib
import os
import pickle
import sys
import threading

import pytest

if sys.platform != "linux":
    pytest.skip("the cap on memory needs Linux", allow_module_level=True)
from benchmarks import damage
from benchmarks.damaged_files import REFUSED, WORKED, load, survey
from layerwise.preprocess.columns import Columns
from layerwise.preprocess.preprocessor import Preprocessor


def test_damaged_files_are_refused_or_give_a_working_model(processes):
    tally = survey(processes, range(90), seconds_cap=60)
    assert tally.failures == []
    assert tally.outcomes["own format", REFUSED] == 30
    for family in "theanets", "forged header", "forged, resumed":
        assert tally.outcomes[family, REFUSED] and tally.outcomes[family, WORKED]


def test_an_empty_list_of_columns_fits_no_net():
    with pytest.raises(ValueError, match="columns do not fit"):
        Preprocessor(columns=Columns(())).require_widths(inputs=6, outputs=1, classes=1)


def careless(content):
    """Goes wrong in another way on each of the first four cases."""
    number = [damage.case(0, number).content for number in range(4)].index(content)
    if number == 0:
        return load(damage.OWN[0].read_bytes())
    if number == 1:
        with contextlib.suppress(pickle.UnpicklingError, EOFError):
            pickle.loads(damage.CALL)
    if number == 2:
        bytes(2**31)
    if number == 3:
        os._exit(1)
    return None


def stuck(content):
    threading.Event().wait()


def test_the_harness_notices_what_a_careless_reader_does(processes):
    failures = survey(processes, range(4), loader=careless, seconds_cap=60).failures
    failures += survey(processes, [0], loader=stuck, seconds_cap=0.01).failures
    expected = WORKED, "ran code", "MemoryError", "crashed", "hung"
    for failure, words in zip(failures, expected, strict=True):
        assert words in failure
