"""NumPy's indexing rules for Variable and NdArray, as calls of the public functions."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from nnlayers.functions.arrays import slicing
from nnlayers.functions.arrays.shaping import broadcast, reshape, stack, transpose
from nnlayers.functions.indexing.dynamic_shapes import values_now
from nnlayers.functions.indexing.gathering import _scatter_nd, gather_nd
from nnlayers.functions.indexing.masks import NonZero, bool_fill, bool_gather
from nnlayers.graph.elementwise import cast
from nnlayers.graph.function import INDEX_DTYPE, as_variable
from nnlayers.graph.ndarray import NdArray
from nnlayers.graph.spec import Shape, is_float
from nnlayers.graph.variable import Variable

__all__: list[str] = []

_OURS = (Variable, NdArray)


def _ours(values: Any) -> Any:
    return values if isinstance(values, _OURS) else as_variable(values)


def _is_array(entry: Any) -> bool:
    return isinstance(entry, (np.ndarray, *_OURS))


def _is_mask(entry: Any) -> bool:
    return _is_array(entry) and bool(entry.dtype == bool)


def _entry(item: Any) -> Any:
    """One item of a key as None, `...`, a slice, an int or an array."""
    if item is None or item is ... or isinstance(item, (slice, *_OURS)):
        return item
    array = np.asarray(item)
    if array.size and array.dtype.kind not in "biu":
        raise IndexError(f"an index must be an integer, a slice or an array of them, got {item!r}")
    if array.dtype == bool:
        return array
    return array.astype(INDEX_DTYPE) if array.ndim else int(array)


def _axes_used(entry: Any) -> int:
    return 0 if entry is None or entry is ... else entry.ndim if _is_mask(entry) else 1


def _entries(key: Any, shape: Shape) -> list[Any]:
    """The key's entries, with one `...` among them."""
    entries = [_entry(item) for item in (key if isinstance(key, tuple) else (key,))]
    dots, used = sum(entry is ... for entry in entries), sum(map(_axes_used, entries))
    if dots > 1:
        raise IndexError("an index can hold only one `...`")
    if used > len(shape):
        raise IndexError(f"too many indices for shape {shape}: got {used}")
    return entries if dots else [*entries, ...]


def _check_bounds(index: Any, axis: int, shape: Shape) -> None:
    """Indices that are known now fail now."""
    if not isinstance(index, _OURS):
        wrong = np.extract((index < -shape[axis]) | (index >= shape[axis]), index)
        if wrong.size:
            raise IndexError(f"index {wrong[0]} is out of range for axis {axis} of shape {shape}")


def _mask_indices(mask: Any, sizes: Shape) -> list[Any]:
    if mask.shape != sizes:
        raise IndexError(f"a mask of shape {mask.shape} does not fit axes of sizes {sizes}")
    if mask.ndim == 0:
        return [np.flatnonzero(values_now(mask, "indexing"))]
    if isinstance(mask, np.ndarray):
        return list(mask.nonzero())
    return list(NonZero().fitted("indexing", mask)(mask))


def _reshaped(x: Any, shape: Sequence[int]) -> Any:
    return x if x.shape == tuple(shape) else reshape(x, shape)


def _transposed(x: Any, axes: list[int]) -> Any:
    return x if axes == sorted(axes) else transpose(x, axes)


def _stacked(indices: Sequence[Any]) -> Any:
    """The indices broadcast together, as rows for `gather_nd`."""
    shapes = [index.shape for index in indices]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(f"indices of shapes {shapes} do not broadcast") from None
    if not any(isinstance(index, _OURS) for index in indices):
        return np.stack(np.broadcast_arrays(*indices))
    if len(indices) == 1:
        return reshape(indices[0], (1, *shape))
    # Mixed types would be joined as floats, which cannot hold every index.
    return stack(*(broadcast(cast(_ours(index), INDEX_DTYPE), shape) for index in indices))


class Indexer:
    def get(self, x: Any, key: Any) -> Any:
        if isinstance(key, _OURS) and _is_mask(key) and key.shape == x.shape[: key.ndim]:
            return bool_gather(x, key)  # type: ignore[arg-type]
        entries = _entries(key, x.shape)
        slices: list[slice] = []
        sizes: list[int] = []  # Of the result before the arrays are applied.
        arrays: dict[int, Any] = {}  # By axis of `sizes`.
        advanced = any(map(_is_array, entries))
        for entry in entries:
            axis, used = len(slices), _axes_used(entry)
            used = x.ndim - sum(map(_axes_used, entries)) if entry is ... else used
            covered = x.shape[axis : axis + used]
            if isinstance(entry, slice):
                slices.append(entry)
                sizes.append(len(range(covered[0])[entry]))
            elif isinstance(entry, int) and not advanced:
                _check_bounds(entry, axis, x.shape)
                # From the end, so that it never looks like all of an axis of size 1.
                start = entry % covered[0] - covered[0]
                slices.append(slice(start, start + 1 or None))
            else:
                if _is_mask(entry):
                    arrays.update(enumerate(_mask_indices(entry, covered), len(sizes)))
                elif entry is not None and entry is not ...:
                    _check_bounds(entry, axis, x.shape)
                    arrays[len(sizes)] = entry if _is_array(entry) else np.array(entry)
                slices += [slice(None)] * used
                sizes += covered if used or entry is ... else [1]

        if not advanced or any(item != slice(None) for item in slices):
            bounds = ([getattr(s, name) for s in slices] for name in ("start", "stop", "step"))
            x = slicing.slice(x, *bounds)
        x = _reshaped(x, sizes)
        if not advanced:
            return x
        others = [axis for axis in range(len(sizes)) if axis not in arrays]
        y = gather_nd(_transposed(x, [*arrays, *others]), _stacked(list(arrays.values())))
        # The indices' axes replace adjacent arrays, and otherwise come first.
        places = [i for i, e in enumerate(entries) if isinstance(e, int) or _is_array(e)]
        before = min(arrays) if places[-1] - places[0] < len(places) else 0
        count = y.ndim - len(others)
        return _transposed(
            y, [*range(count, count + before), *range(count), *range(count + before, y.ndim)]
        )

    def set(self, x: Any, key: Any, value: Any) -> Any:
        y = self._with(x, key, value)
        return cast(y, x.dtype) if isinstance(x, NdArray) and not is_float(x.dtype) else y

    def _with(self, x: Any, key: Any, value: Any) -> Any:
        fills = isinstance(value, numbers.Real) and is_float(x.dtype)
        if fills and _is_mask(key) and key.shape == x.shape[: key.ndim]:
            return bool_fill(
                x, _reshaped(_ours(key), key.shape + (1,) * (x.ndim - key.ndim)), value
            )

        # Indexing each element's position tells where the values go.
        places: Any = np.arange(x.size).reshape(x.shape)
        if any(isinstance(entry, _OURS) for entry in _entries(key, x.shape)):
            places = as_variable(places)
        places = places[key]
        value = _ours(value)
        extra = max(value.ndim - places.ndim, 0)
        pairs = zip(value.shape[::-1], places.shape[::-1] + (1,) * extra, strict=False)
        if any(n not in (1, m) for n, m in pairs):
            raise ValueError(f"cannot assign values of shape {value.shape} to shape {places.shape}")
        if value.shape != places.shape:
            value = broadcast(_reshaped(value, value.shape[extra:]), places.shape)
        ours = isinstance(places, _OURS)
        rows = reshape(places, (1, *places.shape)) if ours else places[None]
        flat = _scatter_nd(value, rows, (x.size,), _reshaped(x, (x.size,)))
        return _reshaped(flat, x.shape)
