"""The embedding layer: a table with one learned vector for each word of a vocabulary."""

from collections.abc import Sequence

from torch import Tensor
from torch.nn import functional

from ...core.errors import ConfigurationError
from ..context import Context, owner
from ..parameters import Role
from ..shapes import Shape
from .base import BuildContext, Input, Layer, only


class Embedding(Layer):
    """A layer that looks up a vector for each id.

    If the input's last axis has length 1, the vector replaces it. Otherwise that axis becomes time.
    """

    def _set_up(self, build: BuildContext) -> None:
        if self.spec.vocabulary is None:
            raise ConfigurationError("an embedding needs a vocabulary: how many ids there are.")
        if not isinstance(build.below[owner(build.inputs[0])], Input):
            raise ConfigurationError(
                "an embedding reads ids, so its input must be the first layer."
            )
        self.vocabulary = self.spec.vocabulary
        self.w = self._add_weights("w", (self.vocabulary, self._given_size()), 1.0, Role.WEIGHTS)

    def shape_for(self, shapes: Sequence[Shape]) -> Shape:
        shape = only(shapes)
        return *(shape[:-1] if shape[-1] == 1 else shape), self._given_size()

    def _transform(self, inputs: Sequence[Tensor], context: Context) -> Tensor:
        ids = inputs[0].squeeze(-1)
        return functional.embedding(ids, context.tensor(self.w, ids.device))
