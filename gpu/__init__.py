"""The CuPy executor and its CUDA sources. It is imported as `pyjdiff._gpu`.

Julia optimises the same program for every device. These modules turn it into a plan:

1. `lowering` and `lower_*` make strided views and updates in place. Large products go to cuBLAS
   without a copy, and a convolution is such a product with the unrolled windows.
2. `fusion` merges loops of one shape, with the reductions that follow them.
3. `bundling` gives independent groups one launch.
4. `codegen` writes a kernel for each launch, and `kernels` makes one NVRTC module of those that
   differ. It is compiled at the first run, unless `disk_cache` has it.
5. `plan` takes buffers from CuPy's pool, and gives each back after its last use. A failed check
   sets a flag (`status`), and indices are clamped so that the rest of the run does no harm. `jit`
   then traces again, and NumPy takes the other branch or raises on the user's line.

Recurrent layers and CTC have hand-written kernels, compiled for one cell, dtype and width. None
uses atomics, so their results repeat to the bit.

- `persistent.cu` runs all the steps of a recurrence in one launch, and is chosen whenever the
  weights fit on the chip (`variants`). A block has at most 256 threads, so that each may use 255
  registers, and fetches a step's operands two steps ahead.
- `stepwise.cu` takes a launch for each step. It serves wider layers, and large batches of short
  sequences, for which a persistent block would spend its time reading the weights.
- `cells.cuh` has one step of each cell. In float32 its sigmoid uses the GPU's approximate
  exponential and division.
- `ctc.cu` finds the loss in one launch. The gradient takes three: one follows the paths from both
  ends, one links the labels of each class to fix the order of their sum, and one writes each frame.
  It needs `16 N T (2 L + 1)` bytes of scratch memory for labels of width `L`.

`tests/cuda_host` runs all this on the host. It tells ThreadSanitizer only of the orderings that
CUDA promises, uses the host's `exp` and `tanh`, and does not flush subnormal numbers.
"""
