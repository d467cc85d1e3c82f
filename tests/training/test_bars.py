import io
import re
import sys
import threading

import pytest

from layerwise.system.signals import noting_progress

from ..helpers import regression, regressor


def test_bars_show_stage_epoch_losses_and_memory(capsys):
    threads = threading.active_count()
    net = regressor().pretrain(regression(), 0.2, epochs=2, progress=True)
    last = net.history[-1]
    losses = f"loss {last['train']['loss']:.3g} valid {last['valid']['loss']:.3g}"
    assert re.search(
        rf"stage 3/3 hid3, epoch 2/2 \|[█#]+\| 00:00, {losses} [\d,]+ \w*B", capsys.readouterr().err
    )
    assert threading.active_count() == threads


def test_nothing_is_printed_away_from_a_terminal(capsys):
    regressor().pretrain(regression(), epochs=1)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("is_stream", [False, True])
def test_bars_fit_80_columns_whole(capsys, is_stream):
    x, y = regression()
    data = (lambda: (x[:8], y[:8] * 1e3)) if is_stream else (x, y * 1e3)
    regressor().pretrain(data, data, epochs=100, callback=lambda row: True, progress=True)
    lines = [line.rstrip() for line in re.split("[\r\n]", capsys.readouterr().err)]
    drawn = [line for line in lines if "valid" in line]
    assert drawn and max(map(len, lines)) <= 80
    assert all(line.endswith("B") for line in drawn)


def test_a_notebook_gets_bars_and_keeps_none(monkeypatch):
    cell = type("OutStream", (io.StringIO,), {"__module__": "ipykernel.iostream"})()
    monkeypatch.setattr(sys, "stderr", cell)
    regressor().pretrain(regression(), epochs=2)
    shown = cell.getvalue()
    assert "stage 3/3 hid3, epoch 2/2" in shown
    assert "\n" not in shown and re.search("\r +\r$", shown)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="Exceptions have no notes.")
@pytest.mark.parametrize("saved", ["run.pkl", None])
def test_ctrl_c_names_a_saved_file(saved):
    with pytest.raises(KeyboardInterrupt) as caught, noting_progress(lambda: saved):
        raise KeyboardInterrupt
    notes = "".join(getattr(caught.value, "__notes__", []))
    assert ("saved in run.pkl" in notes and "resume=True" in notes) if saved else not notes
