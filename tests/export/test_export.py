"""Exported models agree with ``predict``, and need no layerwise."""

import io
import json
import pickletools
import zipfile

import numpy as np
import onnxruntime
import pytest
import safetensors.torch
import torch
from torch import nn

import layerwise

from ..helpers import classifier, ignore_advice, randomized, regression, regressor
from ..zoo import ZOO

pytestmark = ignore_advice


def last_output(net, x):
    return getattr(net, "predict_proba", net.predict)(x)


def trained(name):
    """Its inputs are far from standard ones, so that the scaling shows."""
    x, *rest = ZOO[name].data()
    x = x if ZOO[name].has_ids else (100 + 3 * x).astype(np.float32)
    net = ZOO[name].random(dtype="float32", standardize=True)
    return net.finetune((x, *rest), epochs=1, keep_best=False), x


def assert_agrees(found, net, x):
    np.testing.assert_allclose(found, last_output(net, x), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("name", ZOO)
def test_to_torch_agrees_through_a_pickle_without_layerwise_and_torch_export(name):
    net, x = trained(name)
    torch.save(
        net.to_torch(ZOO[name].row if ZOO[name].needs_length else None), file := io.BytesIO()
    )
    with zipfile.ZipFile(file) as archive:
        texts = [str(text) for _, text, _ in pickletools.genops(archive.read("archive/data.pkl"))]
    assert not any("layerwise" in text for text in texts)
    module = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_agrees(module(torch.from_numpy(x)).detach(), net, x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("warnings.warn", lambda *given, **more: None)  # On its own cells' weights.
        exported = torch.export.export(module, (torch.from_numpy(x),)).module()
    assert_agrees(exported(torch.from_numpy(x)).detach(), net, x)


def test_it_is_a_copy_that_can_be_trained():
    net, x = (
        randomized(regressor([6, nn.Sequential(nn.Linear(6, 4), nn.Dropout()), 3])),
        regression()[0],
    )
    before, module = net.predict(x), net.to_torch()
    module(torch.from_numpy(x).double()).sum().backward()
    assert_agrees(module(torch.from_numpy(x).double()).detach(), net, x)
    torch.optim.SGD(module.parameters(), 1).step()
    assert sum(param.grad is not None for param in module.parameters()) == 4
    np.testing.assert_array_equal(net.predict(x), before)


def test_a_name_never_becomes_code():
    names = ['a"); raise SystemExit("', "forward", "class", "né.e", "fine"]
    net = randomized(regressor([6, *({"size": 3, "name": name} for name in names)]))
    module, x = net.to_torch(), regression()[0].astype(float)
    assert_agrees(module(torch.from_numpy(x)).detach(), net, x)
    assert module.fine.weight.shape == (3, 3)


def test_a_cell_that_torch_lacks_needs_a_length():
    with pytest.raises(layerwise.ConfigurationError, match=r"hid2 .*prelu.* input_shape"):
        ZOO["rnn"].new().to_torch()


@pytest.mark.parametrize("name", ["tied", "conv2", "lstm"])
def test_onnx_agrees_in_onnxruntime_for_any_rows_and_length(name, tmp_path):
    net, x = trained(name)
    is_open = name == "lstm" and torch.__version__ >= "2.13"
    net.export(path := tmp_path / "nét 1.onnx", None if is_open else ZOO[name].row)
    session = onnxruntime.InferenceSession(path)
    for some in x, x[:1], x[:, :2] if is_open else x[:2]:
        assert_agrees(session.run(["y"], {"x": some})[0], net, some)


def test_safetensors_hold_the_modules_state_and_the_classes(tmp_path):
    x, y = regression()
    net = classifier([6, 5, 2], standardize=True).finetune(
        (x, np.where(y[:, 0] > 0, "up", "down")), epochs=1
    )
    net.export(path := tmp_path / "net.safetensors")
    tensors = safetensors.torch.load_file(path)
    torch.testing.assert_close(tensors, dict(net.to_torch().state_dict()), rtol=0, atol=0)
    np.testing.assert_array_equal(tensors["hid1.weight"].T, net.find("hid1", "w").get_value())
    with safetensors.safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["classes"]) == ["down", "up"]
