"""Derivatives where the code has a tie (`docs/reference/conventions.md#ties`).

When a program is loaded, each outermost `pullback` gets an *alarm*: a count of the ties that could
make it wrong, under a `guard`.

- `uses`, `exits` and `sites` find the *sites*, which are the statements whose ties need counting.
  Most programs have none. A product with a layer's own weights separates the sites before it from
  those after it, and an extreme of extremes counts as one.
- `pairing`, `conditions` and `building` write a program that runs at the point and one step away
  together, and counts the ties that the step parts.
- `watching` adds the guards. Once an alarm has gone off for ties that no step parts, the program is
  replaced by one that tests that itself. Saved programs and the GPU always get that one.
- `limits` extrapolates from four sides, tells smooth ties from true kinks, and finds steps that a
  gradient misses.

After an alarm, `_transforms/running/ties.py` replaces each gradient by its limit. Where Python has
branched on the tie, `_transforms/ties.py` does the same by calling the function again. A Python
loop that ends on a tolerance sets off no alarm if its last tests show it converging. The alarm of a
`scan` has the same carries as the scan, so the two run as one loop.
"""
