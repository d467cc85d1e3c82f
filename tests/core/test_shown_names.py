"""Names and labels stay text wherever they are shown."""

import logging

import numpy as np
import pytest

import layerwise
from layerwise.core.errors import warn

from ..helpers import classifier, ignore_advice, regression, regressor

pytestmark = ignore_advice

NAME, SHOWN = "é\x1b[2J\n\x9b\u202e", r"é\x1b[2J\n\x9b\u202e"
LAYERS = [6, {"size": 5, "name": NAME}, 4, 3]


def assert_is_text(shown):
    assert SHOWN in shown
    assert not any(part in shown for part in ("\x1b[2J", "\x9b", "\u202e"))


def test_in_bars_logs_and_descriptions(capsys, caplog, tmp_path):
    with caplog.at_level(logging.DEBUG, "layerwise"):
        net = regressor(LAYERS).pretrain(
            regression(), epochs=1, progress=True, save_progress=tmp_path / NAME
        )
    assert_is_text(capsys.readouterr().err)
    assert_is_text("\n".join(caplog.messages))
    for thing in net, net.layers, net.params, net.plan("layerwise"):
        assert_is_text(repr(thing))
    assert net.layers[1].name == net.history[0]["layer"] == NAME


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: regressor([6, {"size": -1, "name": NAME}, 3]),
        lambda: regressor(LAYERS).finetune(regression(), **{NAME: 1}),
        lambda: layerwise.load(NAME),
        lambda: classifier().finetune((np.eye(6), [NAME, *"abcde"])),
    ],
)
def test_in_errors(mistake):
    with pytest.raises(layerwise.Error) as caught:
        mistake()
    assert str(caught.value).isprintable()


def test_in_warnings():
    with pytest.warns(layerwise.TrainingWarning) as caught:
        warn(f"layer {NAME}")
    assert str(caught[0].message) == f"layer {SHOWN}"


def test_an_error_still_has_a_line_for_each_problem():
    with pytest.raises(layerwise.ConfigurationError) as caught:
        regressor().finetune(regression(), epochs=-1, batch_size=-1)
    assert len(str(caught.value).splitlines()) == 2
