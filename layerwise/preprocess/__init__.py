"""The ``Preprocessor``: all that a model has learned about its data, apart from weights."""
