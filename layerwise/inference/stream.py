"""``net.stream()``: applies a model to frames as they arrive."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..backend import devices, modes, replay, transfers
from ..backend.torch_internals import tree_leaves, tree_map_only
from ..core.errors import ConfigurationError, DataError
from ..data.doubts import FAR_DEVIATIONS, warn_of_far_inputs
from ..data.sources.source import Source
from ..network.context import Context, ParameterAccess
from ..network.state import ModelState
from ..storage.store import dtype_name
from ..storage.tiles import spans
from ..system import concurrency
from .carrier import Carrier, obstacle_to_carrying
from .settling import settled_plan

_STEPS_AT_A_TIME = 256
# Pieces of one size soon reach a steady state, in which each runs the same operators.
_REPEATS_BEFORE_RECORDING, MOST_RECORDED_STEPS = 4, 16


class Stream:
    """Call it with the next frames, as (frames, features), for the outputs that they complete.

    Pieces may have any size. Joined, the outputs are those of ``predict`` on the whole recording.
    Frames that are refused leave it as it was. Give each thread and recording a stream of its own.
    """

    def __init__(self, model: ModelState, gives_labels: bool) -> None:
        model.require_widths()
        model.require_no_deferred_pretraining()
        model.require_trained_output()
        self._model, self._gives_labels, self._window = (
            model,
            gives_labels,
            model.preprocessor.window,
        )
        self._network = network = model.network.pruned_for_hook(model.network.outputs)
        row = network.layers[0].output_shape
        self._has_time = not self._window and len(row) > 1
        if self._has_time and (obstacle := obstacle_to_carrying(network)):
            raise ConfigurationError(
                f"this model cannot stream, because {obstacle}. Use forward and causal layers, or "
                "train it on the windows of layerwise.recordings."
            )
        columns, self._dtype = model.preprocessor.columns, np.dtype(dtype_name(model.dtype))
        width = len(columns) if columns else row[-1] or 1
        self._frame = self._window.frame_shape or (1,) if self._window else (width,)
        self._needs_checks = bool(columns or network.vocabulary)
        self._has_warned, self._is_usual = False, True
        self._seen: list[object] | None = None
        self.reset()

    def reset(self) -> None:
        """Forget all frames so far, to start a new recording."""
        self._carrier, self._skips = Carrier(self._network), 0
        self._waiting: NDArray[Any] = np.empty((0, *self._frame), np.float32)
        self._replay: tuple[NDArray[Any], replay.Recording, NDArray[Any]] | None = None
        self._size = self._repeats = 0

    def flush(self) -> NDArray[Any]:
        """End the recording, and reset. Return the last outputs, for which a convolution that looks
        ahead had still been waiting."""
        self._follow_model()
        outputs = self._finished(self._compute(None, is_last=True) if self._has_time else None)
        self.reset()
        return outputs

    def __call__(self, frames: Any) -> NDArray[Any]:
        self._follow_model()
        rows, waiting, skips = self._checked(frames), self._waiting, self._skips
        if self._window:
            rows, waiting, skips = self._windows(rows)
        if self._needs_checks and len(rows):
            rows = self._prepared(rows)
        outputs = self._outputs(rows) if len(rows) else None
        self._waiting, self._skips = waiting, skips
        return self._finished(outputs)

    def if_usual(self, rows: NDArray[Any]) -> NDArray[Any] | None:
        """Return the outputs of a net without state, unless a row needs an error or a warning."""
        self._follow_model()
        if rows.shape[1:] != self._frame or rows.dtype.kind != "f":
            return None
        self._is_usual = self._are_usual(rows)
        return self._finished(self._outputs(rows)) if self._is_usual else None

    def _are_usual(self, frames: NDArray[Any]) -> bool:
        return bool((np.abs(frames - self._centre) <= self._reach).all())

    def _follow_model(self) -> None:
        """Take note if the model has other weights or scales, as after training or ``to``."""
        model, params = self._model, self._network.used_params
        seen = [model.preprocessor, *[getattr(x.values, "tensor", None) for x in params]]
        if self._seen and all(map(operator.is_, seen, self._seen)):
            return
        self._seen, self._replay, self._repeats = seen, None, 0
        self._input_scale = scale = model.scale_of(self._network.layers[0].out)
        self._output_scale = model.scale_of(name := model.network.outputs[0])
        self._output_dtype = np.dtype(dtype_name(model.dtype_of(name)))
        self._centre: Any = np.float64(0)
        self._reach: Any = np.finfo(self._dtype).max
        if scale and not (self._has_warned or self._needs_checks):
            mean, spread = (x.reshape(-1, self._frame[-1]) for x in (scale.mean, scale.spread))
            self._centre = mean[0]  # The frames of a window differ little in their scales.
            self._reach = (FAR_DEVIATIONS * spread.min(axis=0)).clip(max=self._reach / 2)

    def _checked(self, frames: Any) -> NDArray[Any]:
        if type(frames) is not np.ndarray:
            known, window = self._model.preprocessor, self._window
            names = window.frame_names(known.input_names) if window else known.input_names
            source = Source("frames", frames, names, types=None if window else known.columns)
            frames = source.read(slice(0, source.shape[0]))
        if frames.shape[1:] != self._frame or not frames.ndim:
            if frames.ndim != 1 or (len(frames) and math.prod(self._frame) > 1):
                raise DataError(
                    f"the frames have shape {frames.shape}, but the stream takes "
                    f"{('frames', *self._frame)}. Give one frame as frame[None].".replace("'", "")
                )
            frames = frames.reshape(-1, *self._frame)
        if frames.dtype.kind not in "biuf":
            raise DataError(f"the frames have dtype {frames.dtype}; they must be real numbers.")
        self._is_usual = self._are_usual(frames)
        if not (self._is_usual or self._model.preprocessor.columns):
            is_bad = ~(np.abs(frames, dtype=np.float64) <= np.finfo(self._dtype).max)
            if is_bad.any():
                number = np.argwhere(is_bad)[0][0]
                raise DataError(
                    f"frame {number} of this piece holds {frames[is_bad][0]}; every value must be "
                    "finite, not NaN. The stream is as it was before the piece."
                )
        return np.asarray(frames)

    def _windows(self, frames: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any], int]:
        """Return the windows that are complete, the frames to keep, and how many to skip next."""
        assert self._window
        size, step, skips = self._window.size, self._window.step, self._skips
        joined = np.ascontiguousarray(np.concatenate([self._waiting, frames[skips:]]))
        count = max(0, (len(joined) - size) // step + 1)
        skips = max(0, skips - len(frames)) + max(0, count * step - len(joined))
        shape = (size * math.prod(self._frame),) if self._window.is_flat else (size, *self._frame)
        inner = joined.strides[-1:] if self._window.is_flat else joined.strides
        strides = joined.strides[0] * min(step, len(joined)), *inner
        rows = np.ndarray((count, *shape), joined.dtype, joined, 0, strides)
        return rows, joined[count * step :].copy(), skips

    def _prepared(self, rows: NDArray[Any]) -> NDArray[Any]:
        """Return ids that have been checked, or the cells of a table as the network's inputs."""
        if columns := self._model.preprocessor.columns:
            if np.isinf(rows).any():
                raise DataError("the frames hold an infinity; every value must be finite or a gap.")
            return columns.expand(rows.astype(np.float64))
        vocabulary = self._network.vocabulary or 0
        if ((rows < 0) | (rows >= vocabulary) | (rows % 1 != 0)).any():
            raise DataError(f"the frames must hold ids: whole numbers from 0 to {vocabulary - 1}.")
        return rows

    def _outputs(self, rows: NDArray[Any]) -> NDArray[Any] | None:
        if len(rows) != self._size:
            self._size, self._repeats, self._replay = len(rows), 0, None
        if self._replay and (self._is_usual or self._repeats % 256):
            self._repeats += 1
            inputs, recording, outputs = self._replay
            self._write(rows, inputs)
            with modes.computing(devices.HOST, with_gradients=False):
                recording.replay({})
            return outputs
        self._repeats, self._replay = self._repeats + 1, None
        before = dict(self._carrier.state)
        try:
            return self._compute(rows)
        except BaseException:
            self._carrier.state = before
            raise

    def _compute(self, rows: NDArray[Any] | None, is_last: bool = False) -> NDArray[Any] | None:
        """Return the network's outputs for these rows or steps, if they complete any."""
        model, name, found = self._model, self._model.network.outputs[0], list[Tensor]()

        def take(output: str, value: Tensor) -> Tensor:
            if output == name:
                found.append((value[0] if self._has_time else value).cpu())
            return value

        def run(x: Tensor | None) -> None:
            if self._has_time:
                self._carrier.push(None if x is None else x[None], context, is_last)
            elif x is not None:
                self._network.forward(self._network.bind_inputs([x]), context)

        shape = rows.shape[1:] if rows is not None and not self._has_time else None
        with concurrency.taking(model.turn), modes.computing(model.device, with_gradients=False):
            plan = settled_plan(model, shape or model.network.some_input_shape(_STEPS_AT_A_TIME), 0)
            context = Context(ParameterAccess(plan.tile_elements), take)
            if rows is None:
                run(None)
            elif self._may_record(plan.rows):
                self._record(rows, run, found)
            else:
                for span in spans(len(rows), _STEPS_AT_A_TIME if self._has_time else plan.rows):
                    run(transfers.upload(self._tensor(rows[span]), model.device))
        return torch.cat(found).numpy() if found else None

    def _tensor(self, rows: NDArray[Any]) -> Tensor:
        x = torch.empty(rows.shape, dtype=self._network.dtype_of(self._network.layers[0]))
        self._write(rows, x.numpy())
        if self._input_scale and not (self._is_usual or self._has_warned):
            self._has_warned = warn_of_far_inputs(x, self._input_scale, None)
            self._seen = None if self._has_warned else self._seen
        return x

    def _write(self, rows: NDArray[Any], out: NDArray[Any]) -> None:
        if self._input_scale:
            self._input_scale.apply(rows, out)
        else:
            out[...] = rows

    def _may_record(self, planned_rows: int) -> bool:
        """Try at each power of two. A module may branch on its values, and a clockwork on time."""
        is_due = (
            self._repeats >= _REPEATS_BEFORE_RECORDING and not self._repeats & self._repeats - 1
        )
        is_small = self._size <= min(MOST_RECORDED_STEPS, planned_rows)
        is_fixed = not any(x.spec.periods or x.spec.form == "module" for x in self._network.layers)
        return is_due and is_small and is_fixed and self._model.device == devices.HOST

    def _record(
        self, rows: NDArray[Any], run: Callable[[Tensor], None], found: list[Tensor]
    ) -> None:
        """Run a piece, and keep its operators if it leaves a state of the same form as before."""
        x, state, recording = self._tensor(rows), self._carrier.state, replay.Recording()
        for key, kept in state.items():  # Replays write into these, so none may be a view.
            state[key] = tree_map_only(Tensor, Tensor.clone, kept)
        before = dict(state)
        with recording.capturing():
            run(x)
            if _form(before) != _form(state) or not found:
                return
            for target, source in zip(
                tree_leaves(before), tree_leaves([state[x] for x in before]), strict=True
            ):
                if isinstance(target, Tensor):
                    target.copy_(source)
        state.update(before)
        if recording.is_complete:
            self._replay = x.numpy(), recording, found[0].numpy()

    def _finished(self, outputs: NDArray[Any] | None) -> NDArray[Any]:
        """Return the network's outputs as ``predict`` gives them."""
        model = self._model
        if outputs is None:
            outputs = np.empty((0, *self._output_shape()), self._dtype)
        if not self._gives_labels:
            values = self._output_scale.invert(outputs) if self._output_scale else outputs
            return values.astype(self._output_dtype)
        numbers = model.losses[0].labels(outputs).astype(np.int64)
        return np.asarray(
            model.preprocessor.labels(outputs.shape[-1])[numbers] if model.has_labels else numbers
        )

    def _output_shape(self) -> tuple[int, ...]:
        network, window = self._model.network, self._window
        if not window or window.is_flat:
            return (
                (network.layers[-1].size,)
                if self._has_time
                else tuple(x or 1 for x in network.layers[-1].output_shape)
            )
        return network.shapes((window.size, *self._frame))[network.outputs[0]]


def _form(state: dict[Any, Any]) -> dict[Any, Any]:
    """Return the shapes in a carrier's state, and its counts but for a recurrent layer's time."""
    return {
        key: [getattr(x, "shape", 0 if isinstance(key, str) else x) for x in tree_leaves(kept)]
        for key, kept in state.items()
    }
