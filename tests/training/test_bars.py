import re
import threading

from ..helpers import regression, regressor


def test_bars_show_stage_epoch_losses_and_memory(capsys):
    threads = threading.active_count()
    net = regressor().pretrain(regression(), epochs=2, progress=True)
    last = net.history[-1]
    losses = f"loss {last['train']['loss']:.4g}, valid {last['valid']['loss']:.4g}"
    assert re.search(
        rf"stage 3/3 hid3, epoch 2/2: 100%.*4/4.*{losses}, [\d,]+ \w*B", capsys.readouterr().err
    )
    assert threading.active_count() == threads


def test_nothing_is_printed_away_from_a_terminal(capsys):
    regressor().pretrain(regression(), epochs=1)
    assert capsys.readouterr() == ("", "")
