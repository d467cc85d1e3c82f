"""What an algorithm provides."""


class Algorithm:
    """A way to train a net."""

    name = ""
    other_names: tuple[str, ...] = ()
    uses_targets = True
    """Whether it reads the targets and trains the output layer."""
    is_staged = False
    """Whether it has a stage for each hidden layer. "local" and "sample" have only one stage."""
    compares_depths = False
    """Whether each stage is a deeper model of the targets, so that their losses can be compared."""
