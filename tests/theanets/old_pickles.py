"""Stand-ins for the classes of theanets and Theano, to write the files that the samples lack."""

import io
import pickle
import struct
from dataclasses import dataclass
from typing import ClassVar

import numpy as np


@dataclass
class Name:
    """A class or function that need not exist."""

    path: str


class Instance:
    def __init__(self, path, /, **state):
        self.path, self.state = path, state


class OldStyleInstance(Instance):
    """Of a Python 2 class that does not derive from ``object``."""


class Call:
    def __init__(self, path, *args):
        self.path, self.args = path, args


@dataclass
class Raw:
    """Opcodes that leave one value on the stack."""

    opcodes: bytes


class Writer(pickle._Pickler):
    """Python's own pickler, taught to write the stand-ins as it would the real things."""

    dispatch: ClassVar = dict(pickle._Pickler.dispatch)

    def save_name(self, name):
        module, _, last = name.path.rpartition(".")
        if self.proto < 4:
            self.write(pickle.GLOBAL + f"{module}\n{last}\n".encode())
        else:
            self.save(module)
            self.save(last)
            self.write(pickle.STACK_GLOBAL)

    def save_call(self, call):
        self.save(Name(call.path))
        self.save(call.args)
        self.write(pickle.REDUCE)

    def save_instance(self, instance):
        if isinstance(instance, OldStyleInstance) and self.proto == 0:
            self.write(b"(i" + "{0}\n{2}\n".format(*instance.path.rpartition(".")).encode())
        elif isinstance(instance, OldStyleInstance):
            self.write(pickle.MARK)
            self.save(Name(instance.path))
            self.write(pickle.OBJ)
        elif self.proto < 2:
            self.save(Call("copy_reg._reconstructor", Name(instance.path), object, None))
        else:
            self.save(Name(instance.path))
            self.write(pickle.EMPTY_TUPLE + pickle.NEWOBJ)
        self.memoize(instance)
        self.save(instance.state)
        self.write(pickle.BUILD)

    dispatch[Name], dispatch[Call] = save_name, save_call
    dispatch[Instance] = dispatch[OldStyleInstance] = save_instance
    dispatch[Raw] = lambda self, raw: self.write(raw.opcodes)


class Python2Writer(Writer):
    """Python 2 has one type for text and bytes."""

    dispatch: ClassVar = dict(Writer.dispatch)

    def save_string(self, value):
        data = value.encode() if isinstance(value, str) else value
        if self.proto == 0:
            self.write(pickle.STRING + repr(data)[1:].encode() + b"\n")
        else:
            self.write(pickle.BINSTRING + struct.pack("<i", len(data)) + data)
        self.memoize(value)

    dispatch[str] = dispatch[bytes] = save_string


def dumps(value, protocol=2, python=3):
    stream = io.BytesIO()
    (Python2Writer if python == 2 else Writer)(stream, protocol).dump(value)
    return stream.getvalue()


def shared(name, value, path="theano.tensor.sharedvar.TensorSharedVariable"):
    container = Instance("theano.gof.link.Container", name=name, storage=[value])
    return Instance(path, name=name, container=container)


def symbol(axes=2):
    kind = Instance("theano.tensor.type.TensorType", broadcastable=(False,) * axes)
    return Instance("theano.tensor.var.TensorVariable", type=kind)


def layer(path, name, size, inputs, params=None, **more):
    variables = [shared(f"{name}.{label}", value) for label, value in (params or {}).items()]
    state = {"name": name, "size": size, "inputs": inputs, "_params": variables}
    state |= {"activation": "relu", "activate": Name("theanets.activations._relu")}
    return Instance(f"theanets.layers.{path}", **(state | more))


def input_layer(size=9, axes=2):
    return layer("base.Input", "in", size, {"out": 0}, input=symbol(axes))


def dense(name, size, inputs, **more):
    rng = np.random.default_rng(size)
    labels = {"w" if len(inputs) == 1 else f"w_{key}": rows for key, rows in inputs.items()}
    params = {label: rng.normal(size=(rows, size)) for label, rows in labels.items()}
    params["b"] = rng.normal(size=size)
    return layer("feedforward.Feedforward", name, size, inputs, params, **more)


def loss(path="theanets.losses.MeanSquaredError", **more):
    state = {"weight": 1.0, "_target": symbol(), "_weights": None, "output_name": "out:out"}
    return Instance(path, **(state | more))


def net(layers=None, losses=None, path="theanets.feedforward.Regressor"):
    """As theanets 0.7 saves it."""
    model = Instance(path)
    layers = layers or [input_layer(), dense("hid1", 8, {"in:out": 9}), dense("out", 3, {"out": 8})]
    model.state = layers, losses or [loss()]
    return model


def storages(model):
    """The list that holds each parameter's array, by name."""
    params = (param.state for each in model.state[0] for param in each.state["_params"])
    return {param["name"]: param["container"].state["storage"] for param in params}
