"""The CuPy executor and its CUDA sources. It is imported as `pyjdiff._gpu`."""
