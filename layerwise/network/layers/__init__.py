"""The layer classes, by the name of their form."""

from ..specs import CELLS
from .arranging import Add, Align, ChannelsLast, Concat, Flat, Pool, Product, Reshape, Stretch
from .base import Layer
from .convolution import Convolution1, Convolution2
from .dense import Dense, Tied
from .embedding import Embedding
from .module import AbsentModule
from .normalization import LayerNorm
from .recurrent import Recurrent

CLASSES: dict[str, type[Layer]] = {
    "ff": Dense,
    "tied": Tied,
    "flat": Flat,
    "reshape": Reshape,
    "pool": Pool,
    "align": Align,
    "stretch": Stretch,
    "channels last": ChannelsLast,
    "concat": Concat,
    "product": Product,
    "add": Add,
    "layernorm": LayerNorm,
    "conv1": Convolution1,
    "conv2": Convolution2,
    **dict.fromkeys(CELLS, Recurrent),
    "bidirectional": Recurrent,
    "embedding": Embedding,
    "module": AbsentModule,
}
