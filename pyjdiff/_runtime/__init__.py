"""Julia inside the Python process.

libjulia is loaded through ctypes, and needs no Julia package beyond the standard library. Python
calls two C functions: one exchanges JSON, and one runs a loaded program on the memory of NumPy's
arrays, whatever their strides. Julia has no signal handlers (`runtime.py` says why), so its work
stops for Ctrl-C only where it reads a flag (`julia/ir/interrupts.jl`).
"""
