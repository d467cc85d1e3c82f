"""Rows of the data as weights."""

from .base import Algorithm


class Sample(Algorithm):
    name = "sample"
