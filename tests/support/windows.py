"""Convolutions written one kernel tap at a time, as references."""

import numpy as np


def _taps(kernel, counts, stride, dilation):
    """Each tap, with the `counts` positions that it meets in a padded image."""
    ones = (1,) * len(kernel)
    for tap in np.ndindex(*kernel):
        axes = zip(tap, counts, stride or ones, dilation or ones, strict=True)
        yield (..., *tap), (..., *(slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, s, d in axes))


def _dense(w, group):
    """Grouped filters as ungrouped ones, with zeros between the groups."""
    rows, columns = len(w) // group, w.shape[1]
    dense = np.zeros((len(w), columns * group, *w.shape[2:]))
    for k, row in enumerate(w):
        dense[k, k // rows * columns :][:columns] = row
    return dense


def _on_images(layer):
    def reference(x, w, b=None, *, base_axis=1, channel_last=False, group=1, **geometry):
        batch = x.shape[:base_axis]
        x = x.reshape(-1, *x.shape[base_axis:])
        if channel_last:
            x, w = np.moveaxis(x, -1, 1), np.moveaxis(w, -1, 1)
        y = np.moveaxis(layer(x, _dense(w, group), **geometry), 1, -1) + (0 if b is None else b)
        y = y if channel_last else np.moveaxis(y, -1, 1)
        return y.reshape(batch + y.shape[1:])

    return reference


@_on_images
def convolve(x, w, pad=None, stride=None, dilation=None):
    x = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in pad or [0] * (x.ndim - 2))])
    spans = np.multiply(np.subtract(w.shape[2:], 1), dilation or 1) + 1
    counts = (x.shape[2:] - spans) // (stride or 1) + 1
    taps = _taps(w.shape[2:], counts, stride, dilation)
    return sum(np.einsum("nc...,kc->nk...", x[at], w[tap]) for tap, at in taps)


@_on_images
def deconvolve(x, w, pad=None, stride=None, dilation=None, output_padding=0):
    spans = np.multiply(np.subtract(w.shape[2:], 1), dilation or 1) + 1
    sizes = np.multiply(np.subtract(x.shape[2:], 1), stride or 1) + spans + output_padding
    y = np.zeros((len(x), w.shape[1], *sizes))
    for tap, at in _taps(w.shape[2:], x.shape[2:], stride, dilation):
        y[at] += np.einsum("nc...,ck->nk...", x, w[tap])
    return y[..., *(slice(p, -p or None) for p in pad or ())]
