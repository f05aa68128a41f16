import numpy as np
from scipy import signal

import nnlayers.functions as F
from tests.support.case import Case

WINDOW = np.pad(signal.get_window("hamming", 6), 1)
OPTIONS = {"window_size": 6, "stride": 2, "fft_size": 8, "window_type": "hamming"}


def stft(x):
    y = signal.stft(x, window=WINDOW, nperseg=8, noverlap=6, boundary="even")[2] * WINDOW.sum()
    return y.real, y.imag


def istft(real, imaginary):
    return signal.istft(real + 1j * imaginary, window=WINDOW, noverlap=6)[1] / WINDOW.sum()


CASES = [
    Case(F.stft, stft, [(2, 14)], OPTIONS),
    Case(F.istft, istft, [(2, 5, 7), (2, 5, 7)], OPTIONS),
]
