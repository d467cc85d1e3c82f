"""theanets' smaller names and options, its loss "mmd", and its penalties on recurrent layers."""

import gzip
import importlib
import io
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import layerwise

from ..helpers import assert_same_weights, ignore_advice, randomized, regression, regressor

pytestmark = ignore_advice
X, Y = regression()
STILL = {"algo": "sgd", "lr": 0, "epochs": 1, "keep_best": False}
QUICK = {"algo": "adam", "lr": 0.02, "epochs": 2, "keep_best": False}


def test_names(capsys):
    for name in "util", "feedforward", "recurrent", "convolution", "graph", "main":
        assert importlib.import_module(f"layerwise.{name}") is getattr(layerwise, name)
    net = regressor([6, 5, 3])
    assert (net.num_params, str(net.find("hid1", "w"))) == (53, "hid1.w")
    layerwise.log("{} of {total:.1f}", 1, total=2)
    assert capsys.readouterr().out.endswith(" 1 of 2.0\n")
    matrix = layerwise.util.random_matrix(50, 40, sparsity=0.5, radius=2, rng=0)
    assert (np.linalg.norm(matrix, 2), np.mean(matrix == 0)) == pytest.approx((2, 0.5), abs=0.03)
    assert layerwise.util.random_matrix(1, 2, diagonal=3).tolist() == [[3, 0]]
    assert layerwise.util.random_vector(2, 5, 0).tolist() == [5, 5]


def test_regularizers_holds_options():
    nets = (
        regressor().finetune((X, Y), **QUICK, **options)
        for options in (
            {"regularizers": {"input_dropouts": 0.2}},
            {"input_dropout": 0.2, "regularizers": ()},
        )
    )
    assert_same_weights(*nets)
    with pytest.raises(layerwise.ConfigurationError, match="no objects"):
        regressor().finetune((X, Y), regularizers=[object()])


def test_rng_takes_the_place_of_the_models_seed_in_a_call():
    def trained(seed, **options):
        return randomized(regressor(rng=seed)).finetune((X, Y), input_noise=0.1, **QUICK, **options)

    assert_same_weights(trained(1, rng=2), trained(2))
    assert trained(1).history[0]["train"] != trained(2).history[0]["train"]


@pytest.mark.parametrize("protocol", range(6))
def test_load_opens_what_pickle_dump_wrote(protocol):
    nets = [randomized(regressor()), regressor()]
    nets[0].note = "\xe9" * 300
    file = io.BytesIO(b"".join(pickle.dumps(net, protocol) for net in nets))
    for net in nets:
        assert_same_weights(layerwise.load(file), net)
    packed = gzip.compress(pickle.dumps(layerwise.Experiment(nets[0]), protocol))
    assert_same_weights(layerwise.Regressor.load(io.BytesIO(packed)), nets[0])
    with pytest.raises(layerwise.CheckpointError, match="pickle of 2 models"):
        layerwise.load(io.BytesIO(pickle.dumps(nets, protocol)))


@pytest.mark.parametrize("version", [1, 2, 3, 4])
def test_and_what_it_wrote_under_each_release(version):
    path = Path(__file__).parents[1] / f"fixtures/formats/{version}/dumped.pkl"
    assert_same_weights(layerwise.load(path), pickle.loads(path.read_bytes()))


class Trap:
    def __reduce__(self):
        return pytest.fail, ("code from the file has run",)


def test_and_runs_nothing_from_it():
    (net := regressor()).trap = Trap()
    assert_same_weights(layerwise.load(io.BytesIO(pickle.dumps(net))), net)


def test_batches_with_time_first_draw_a_warning():
    net, batch = regressor([1, (4, "rnn"), 1]), [np.ones((12, 8, 1))] * 2
    with pytest.warns(layerwise.TrainingWarning, match=r"time seems to be its first axis"):
        net.finetune(lambda: batch, batch_size=8, train_batches=1, valid_batches=1, **QUICK)
    net.finetune(lambda: batch, batch_size=12, train_batches=1, valid_batches=1, **QUICK)


SEQUENCES = X[:100].reshape(20, 5, 6), Y[:100].reshape(20, 5, 3)
PENALTIES = {
    "hidden_l2": lambda h: np.mean(h**2),
    "recurrent_state": lambda h: np.mean(np.diff(h, axis=1) ** 2),
    "recurrent_norm": lambda h: np.mean(np.diff(np.linalg.norm(h, axis=2), axis=1) ** 2),
}


def recurrent(**arguments):
    return randomized(regressor([6, (4, "rnn", "tanh"), (5, "gru"), 3], **arguments))


@pytest.mark.parametrize("name", PENALTIES)
def test_a_penalty_has_its_value_and_its_gradient(name):
    def penalty(net, outputs=("hid1:out", "hid2:out")):
        found = net.feed_forward(SEQUENCES[0])
        return 0.3 * np.mean([PENALTIES[name](found[output]) for output in outputs])

    def reported(net, data=SEQUENCES, given=0.3):
        row = net.finetune(data, micro_batch=7, **STILL, **{name: given}).history[-1]["train"]
        return row["loss"] - row["err"]

    want = penalty(net := recurrent())
    assert reported(net) == pytest.approx(want)
    assert reported(recurrent(weighted=True), (*SEQUENCES, np.full((20, 5), 2))) == pytest.approx(
        want
    )
    if name != "hidden_l2":
        given = {"weight": 0.3, "pattern": "hid1:pre"}
        assert reported(net, given=given) == pytest.approx(penalty(net, ["hid1:pre"]))
    bias = net.find("hid1", "b")
    bias.set_value((start := bias.get_value()) + 1e-6)
    slope, data = (penalty(net) - want) / 1e-6, (SEQUENCES[0], recurrent().predict(SEQUENCES[0]))
    stepped = recurrent().finetune(data, **STILL | {"lr": 1, name: 0.3}).find("hid1", "b")
    assert (start - stepped.get_value()).sum() == pytest.approx(slope, rel=1e-4)


def test_a_penalty_in_time_sees_neither_padding_nor_dropout():
    def penalty(steps, **options):
        data = *(part[:, :steps] for part in SEQUENCES), np.tile(np.arange(steps) < 2, (20, 1))
        given = STILL | {"recurrent_state": {"weight": 1, "pattern": "hid1"}} | options
        row = recurrent(weighted=True).finetune(data, **given).history[-1]["train"]
        return row["loss"] - row["err"]

    assert [penalty(5), penalty(3, hidden_dropout=0.5)] == pytest.approx([penalty(2)] * 2)


def test_a_softmax_inside_a_gated_cell_draws_a_warning():
    with pytest.warns(layerwise.TrainingWarning, match="inside a gated cell"):
        layerwise.Classifier([6, (3, "rrnn")]).finetune(
            (SEQUENCES[0], SEQUENCES[1].argmax(2)), **STILL
        )


def test_weights_from_another_kind_of_cell_draw_a_warning():
    source, net = (
        regressor([6, {"form": "clockwork", "size": 4, "periods": x}, 3]) for x in [(2, 1), (1, 2)]
    )
    with pytest.warns(layerwise.TrainingWarning, match="hid1 .* differs in periods"):
        net.load(source, strict=False)


def test_a_callable_loss_may_differentiate_through_an_lstm():
    def stepped(differentiates):
        seen = []

        class Tap(torch.nn.Module):
            def forward(self, x):
                seen[:] = [x.clone().requires_grad_(torch.is_grad_enabled())]
                return seen[0]

        def loss(output, targets):
            if differentiates and output.requires_grad:
                output = (
                    output
                    + 0 * torch.autograd.grad(output.sum(), seen, create_graph=True)[0][..., :3]
                )
            return (output - targets) ** 2

        net = randomized(regressor([(None, 6), Tap(), (4, "lstm"), 3], loss=loss, dtype="float32"))
        return net.finetune(SEQUENCES, **STILL | {"lr": 1})

    assert_same_weights(stepped(True), stepped(False), 1e-6)


def test_a_penalty_in_time_needs_sequences():
    with pytest.raises(layerwise.ConfigurationError, match="has no axis of time"):
        regressor().finetune((X, Y), recurrent_state=0.1)


def test_mmd_has_its_formula_and_matches_a_distribution(path):
    def kernel(a, b):
        return np.exp(-((a[:, None] - b) ** 2).sum(-1) / 3).mean()

    randomized(regressor([6, 16, 3], loss="MaximumMeanDiscrepancy", kernel=3)).save(path)
    net, t = layerwise.load(path), Y[::-1] + 2.0
    y = net.predict(X)
    before = kernel(t, t) - 2 * kernel(t, y) + kernel(y, y)
    assert net.evaluate((X, t))["loss"] == pytest.approx(before, rel=1e-6)
    net.finetune((X, t), algo="adam", lr=0.03, epochs=80, batch_size=0)
    assert net.evaluate((X, t))["loss"] < before / 20
    with pytest.warns(layerwise.TrainingWarning, match="'mmd' couples rows"):
        net.finetune((X, t), micro_batch=5, **QUICK)
    with pytest.raises(layerwise.ConfigurationError, match="takes no weights"):
        regressor(loss="mmd", weighted=True).finetune((X, Y, X[:, 0] ** 2))
