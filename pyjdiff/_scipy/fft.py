"""`scipy.fft`: the transforms that `numpy.fft` has too, and Hermitian ones in more dimensions."""

from scipy import fft

from pyjdiff._numpy.fft import implement_module

implement_module(fft)
