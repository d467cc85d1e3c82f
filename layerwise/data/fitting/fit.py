"""Fits a model to its training data. The other files of this folder only read; this one assigns.

It is given a draft of the model, which the model adopts once the run is sure to start. The only
other way for a model to get a ``Preprocessor`` is to copy one, from a file, a model or a process.
"""

import numbers
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from ...core.errors import ConfigurationError, warn
from ...network.state import INPUT, OUTPUT, ModelState
from ...options import checks
from ...preprocess.preprocessor import Preprocessor
from ...preprocess.table import Table
from .. import holding_out
from ..opening import checked, open_data, open_source
from ..parts import DataSpec, Parts
from ..sources.tables import as_table
from ..sources.windows import WindowReader
from ..streams import Data, Stream
from . import classes, columns, scaling

SHARE = checks.real("data, or a share above 0 and below 1", lambda share: 0 < share < 1)


class TrainingData(NamedTuple):
    """If there are no rows to validate on, ``valid`` is ``train``. ``whole`` is the training
    data before any rows were held out."""

    train: Data
    valid: Data
    held_out_share: float
    whole: Data


def take_saved_columns(draft: ModelState, saved: Preprocessor) -> None:
    """Make a resumed run read its columns as the saved run did, and not guess their types again."""
    may_prepare = draft.prepare or INPUT in draft.open_widths
    own = draft.preprocessor.with_names(saved.input_names, saved.target_names)
    draft.preprocessor = replace(
        own, columns=own.columns or (saved.columns if may_prepare else None)
    )


def fit_to_data(
    spec: DataSpec,
    train: Any,
    valid: Any,
    default_share: Callable[[int], float],
    class_weight: classes.ClassWeight = None,
    separates_windows: bool = True,
    is_resumed: bool = False,
) -> TrainingData:
    """Open the data, and give the draft what it lacks: column types, names, classes and widths.

    ``valid`` is data, or the share of the rows to hold out. If it is ``None``, ``default_share``
    gives that share from the number of rows, and a new run keeps to rows that have never trained.
    """
    draft, before = spec.model, spec.model.preprocessor
    is_share = isinstance(valid, numbers.Real)
    given_share = checks.checked("valid", valid, SHARE) if is_share else 0.0
    share_of = default_share if valid is None else lambda rows: given_share
    if spec.losses and before.is_borrowed:
        draft.preprocessor = replace(before, target_names=None, classes=None)

    source = _with_table(spec, open_source(spec, train))
    _fit_columns_and_widths(spec, source, share_of)
    whole = training = validation = checked(spec, source)
    first, has_targets = training.first, spec.losses and not draft.is_autoencoder
    target_names = first.targets[0].source.reader.columns if has_targets else None
    draft.preprocessor = draft.preprocessor.with_names(first.x.source.reader.columns, target_names)
    if isinstance(reader := first.x.source.reader, WindowReader):
        draft.preprocessor = replace(draft.preprocessor, window=reader.windows.window)

    share = usual = share_of(holding_out.known_rows(whole) or 0)
    if share and not (is_share or is_resumed):
        share = holding_out.unseen_share(draft, whole, share)
    has_no_unseen_rows = usual and not share
    if share:
        try:
            training, validation = holding_out.split(training, share, draft.seed, separates_windows)
        except holding_out.CannotSplit:
            if is_share:
                raise
            share = 0.0
    elif valid is not None:
        of_valid = replace(spec, role="validation", max_batches=None, counts_batches=False)
        validation = open_data(of_valid, valid)

    datasets = list(dict.fromkeys([training, validation]))
    if spec.losses and draft.preprocessor.classes is None:
        found, count = classes.learn(draft, datasets, before.classes)
        draft.preprocessor = replace(draft.preprocessor, classes=found)
        if count and OUTPUT in draft.open_widths:
            draft.resize(OUTPUT, count)
            for data in datasets:
                data.first.follow_output()
    if spec.losses and class_weight:
        spec.class_weights[:] = classes.weights(draft, training, class_weight)
    if (types := draft.preprocessor.columns) and not before.columns and training.first.has_weights:
        types = columns.with_weighted_means(types, training.first)
        draft.preprocessor = replace(draft.preprocessor, columns=types)
    if has_no_unseen_rows:  # Last, so that data which is refused gets only its error.
        warn(
            "earlier calls have trained on the rows that this one would hold out, so it has no "
            "validation, and stops by its training loss or its limit of epochs. To validate, give "
            "other data as valid, or give every call the same share, such as valid=0.1."
        )
    return TrainingData(training, validation, share, whole)


def _with_table(spec: DataSpec, source: Parts | Stream) -> Parts | Stream:
    """Return the source with its inputs as a ``Table``, if the model prepares them and they are
    one. A table keeps its encoding, so all the steps that follow share that."""
    draft = spec.model
    if isinstance(source, Stream) or draft.network.vocabulary:
        return source
    draft.prepare |= isinstance(source.x, Table) and INPUT in draft.open_widths
    known, name = draft.preprocessor, f"{spec.role} inputs"
    if not (draft.prepare or known.columns):
        return source
    table = as_table(name, source.x, known.input_names, False, known.columns)
    if table is None:
        return source
    if known.columns:
        columns.check_later_table(table, known.columns)
    return replace(source, x=table)


def _fit_columns_and_widths(
    spec: DataSpec, source: Parts | Stream, share_of: columns.Share
) -> None:
    """Learn what has to be known before the data can be checked against the network."""
    draft, parts = spec.model, source.first_parts if isinstance(source, Stream) else source
    if draft.prepare and not (draft.preprocessor.columns or draft.network.vocabulary):
        if isinstance(source, Stream):
            raise ConfigurationError(
                "prepare=True learns from a whole table, and not from batches. Give the table, or "
                "use standardize=True."
            )
        types = columns.learn(spec, parts.x, share_of)
        draft.preprocessor = replace(draft.preprocessor, columns=types)
    if INPUT in draft.open_widths:
        draft.resize(INPUT, columns.input_width(spec, parts.x))
    if OUTPUT in draft.open_widths and (width := columns.output_width(spec, parts.targets)):
        draft.resize(OUTPUT, width)


def fit_scaling(
    draft: ModelState, train: Data, *, may_auto_scale: bool, keeps_inputs: bool, trains_output: bool
) -> None:
    """Give the draft the scales that it lacks. This reads the data, so it waits for the plan.

    ``may_auto_scale`` is true in the calls that choose their options. ``keeps_inputs`` means that
    the algorithm needs the inputs unscaled, and ``trains_output`` that the output layer will learn.
    """
    if draft.preprocessor.is_borrowed and train.first.targets:
        scale = draft.preprocessor.target_scale
        scale = scaling.for_borrowed_output(draft, train) if scale and trains_output else scale
        draft.preprocessor = replace(draft.preprocessor, target_scale=scale, is_borrowed=False)
    inputs, targets = scaling.learn(draft, train, may_auto_scale, keeps_inputs)
    draft.preprocessor = replace(draft.preprocessor, input_scale=inputs, target_scale=targets)
