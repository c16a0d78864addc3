"""Optimisers over trees of parameters, with PyTorch's options and arithmetic.

Call `state = opt.init(params)` once, and then `params, state = opt.update(params, grads, state)`,
for any tree of real or complex floats. Neither changes its arguments, so a whole step can go under
`jit`. The state is a dict that `nn.save` can store: `"step"` counts the updates.

`lr` is a number, or a function of the number of updates made so far. Under `jit` that number is
traced, so the step is traced once for each branch that the function takes. Keep a table of rates
in an array: indexing a list traces every step.

Groups and frozen parameters
----------------------------

A parameter's name is its keys in the tree, joined by dots, such as `"encoder.0.weight"`. A pattern
is a name, the start of one up to a dot (`"encoder"`), or has the wildcards `*` and `?`
(`"*.bias"`). One that matches no parameter is an error.

- `groups` maps a pattern, or a tuple of them, to the options that differ for those parameters.
  Every group that matches applies, and a later one overrides an earlier one.
- `frozen` is a pattern or a list of them. Those parameters and their moments stay as they are,
  whatever their gradient, momentum or weight decay. Buffers, such as running statistics, still
  change in `train`.

To freeze or thaw in mid-training, make another optimiser and keep the state. Its entry `"skipped"`
counts the updates that each frozen parameter has missed, so Adam resumes it as PyTorch would.

>>> params = {"encoder": {"weight": np.ones(2)}, "head": {"weight": np.ones(2), "bias": np.ones(1)}}
>>> sgd = pjd.optim.SGD(0.1, groups={"*.bias": {"lr": 0.5}}, frozen="encoder")
>>> sgd.update(params, params, sgd.init(params))[0]
{'encoder': {'weight': array([1., 1.])},
 'head': {'weight': array([0.9, 0.9]), 'bias': array([0.5])}}
"""

from pyjdiff._optimisers import SGD, Adam, AdamW, clip_by_global_norm

__all__ = ["SGD", "Adam", "AdamW", "clip_by_global_norm"]
