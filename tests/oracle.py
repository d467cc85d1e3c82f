"""The same training in plain autograd, sharing no code with the package."""

import torch

ACTIVATIONS = {
    "linear": lambda x: x,
    "relu": torch.relu,
    "tanh": torch.tanh,
    "logistic": torch.sigmoid,
    "softmax": lambda x: x.softmax(dim=1),
}


class PlainNet:
    def __init__(self, net):
        self.activations = [ACTIVATIONS[layer.spec.activation] for layer in net.layers[1:]]
        self.named = {p.name: torch.tensor(p.get_value(), requires_grad=True) for p in net.params}
        self.params = list(self.named.values())

    def __call__(self, x):
        x = torch.tensor(x, dtype=self.params[0].dtype)
        for activation, w, b in zip(
            self.activations, self.params[::2], self.params[1::2], strict=True
        ):
            x = activation(x @ w + b)
        return x

    def mse(self, x, y):
        return (self(x) - torch.tensor(y)).square().mean()

    def descend(self, optimizer, loss, before_step=lambda: None):
        optimizer.zero_grad()
        loss.backward()
        before_step()
        optimizer.step()

    def weights(self):
        return {name: value.detach().numpy() for name, value in self.named.items()}
