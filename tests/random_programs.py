"""Random NumPy programs, as source: views, writes, broadcasts, reductions, indexing, branches."""

import numpy as np

SIZES = (1, 2, 3, 3, 4, 5, 17, 50)
MAX_SIZE = 6000


class Generator:
    """Each line is run as it is written, and kept if NumPy accepts it."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.x = self.rng.normal(size=self.shape())
        if self.rng.random() < 0.3:
            self.x = np.asfortranarray(self.x)
        self.lines = ["a0 = x * 1.0"]
        self.scope = {"np": np, "x": self.x, "a0": self.x * 1.0}
        self.names = ["a0"]

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def shape(self):
        return tuple(self.pick(SIZES) for _ in range(self.rng.integers(1, 4)))[
            :: self.pick((1, -1))
        ]

    def key(self, shape, fancy):
        entries = []
        for n in shape:
            i, j = sorted(self.rng.integers(0, n + 1, 2))
            options = [":", ":", "1:", ":-1", "::-1", "::2", f"{i}:{j}", f"{i - n if i < n else 0}"]
            if fancy and n:
                options += [str(self.rng.integers(-n, n, 3).tolist())] * 4
                options += [str((self.rng.random(n) < 0.5).tolist())]
            entries += [self.pick(options)] + ["None"] * (self.rng.random() < 0.08)
        return ", ".join(entries[: self.rng.integers(1, len(entries) + 2)]) or "..."

    def fitted(self, shape):
        """An expression that broadcasts to `shape`."""
        name = self.pick(self.names)
        if self.rng.random() < 0.15:
            return f"{self.rng.normal():.2f}"
        if self.rng.random() < 0.5:
            matching = [n for n in self.names if np.shape(self.scope[n]) == shape]
            return self.pick(matching) if matching else name
        size = int(np.prod(shape))
        if np.size(self.scope[name]) < size:
            return f"np.mean({name})" if np.size(self.scope[name]) else "0.5"
        return f"np.ravel({name})[:{size}].reshape({shape})"

    def expression(self):
        a = self.pick(self.names)
        value = self.scope[a]
        shape, b = np.shape(value), self.fitted(np.shape(value))
        axis = self.pick([None, 0, -1, tuple(range(len(shape)))[::2]])
        return self.pick([
            f"{a} {self.pick('+-*')} {b}", f"{a} * 0.5 + {b} * {a}", f"{a} / (2 + np.cos({b}))",
            f"np.{self.pick(['tanh', 'sin', 'arctan'])}({a})", f"np.exp(-{a} ** 2)",
            f"np.where({a} > 0.123, {a}, {b})", f"np.logaddexp({a}, {b})",
            f"{a}[{self.key(shape, False)}]", f"{a}[{self.key(shape, False)}]",
            f"{a}[{self.key(shape, True)}]", f"{a}[{a} > 0.123]",
            f"{a}.T", f"{a}.reshape(-1)", f"{a}.reshape({shape[::-1]})", f"{a}.copy()",
            f"{a}.sum({axis}, keepdims={self.pick([True, False])}) / 4",
            f"np.max({a} + np.linspace(0, 1, {a}.size).reshape({shape}), {axis})",
            f"np.cumsum({a}, {self.pick([0, -1])}) / 4",
            f"{a} @ np.swapaxes({a}, -1, -2) / 4", f"np.tensordot({a}, {a}, ([0], [0])) / 4",
            f"np.concatenate([{a}, {a} * 2], {self.pick([0, -1])})", f"np.array([{a}, {a} + {b}])",
            f"np.array_split({a}, 2)[1]", f"np.broadcast_to({a}, (2, *{shape}))",
            f"np.zeros({shape})", f"np.ones({self.shape()}, order='{self.pick('CF')}')",
            f"{a} if np.sum({a}) > 0.123 else -{a}",
        ])  # fmt: skip

    def statement(self, name):
        if self.rng.random() < 0.62:
            return f"{name} = {self.expression()}"
        target = self.pick(self.names)
        fancy = self.rng.random() < 0.3
        key = self.key(np.shape(self.scope[target]), fancy)
        shape = np.shape(eval(f"{target}[{key}]", self.scope))
        value = self.fitted(shape)
        return self.pick([
            f"{target}[{key}] = {value}", f"{target}[{key}] += {value}",
            f"{target}[{key}] *= np.cos({value})", f"{target}[1:] = {target}[:-1]",
            f"{target} -= 0.5 * {self.fitted(np.shape(self.scope[target]))}",
            f"{target}[{target} < -0.321] = 0.25",
            # NumPy's ufunc.at can crash on values that do not broadcast.
            f"np.add.at({target}, np.s_[{key}], np.broadcast_to({value}, {shape}) * 1)",
        ])  # fmt: skip

    def grow(self):
        name = f"a{len(self.names)}"
        try:
            line = self.statement(name)
            if "add.at" in line and not self.scope[line[10:].split(",")[0]].flags.writeable:
                return
            exec(line, self.scope)
        except (ValueError, IndexError, TypeError, AttributeError):
            return
        if line.startswith(f"{name} ="):
            if np.size(self.scope[name]) > MAX_SIZE or type(self.scope[name]) is float:
                return
            self.names.append(name)
        self.lines.append(line)


def random_program(seed):
    """`(source, x)`, where `source` defines `f(x)`, which returns a loss and some of its arrays."""
    generator = Generator(seed)
    for _ in range(generator.rng.integers(3, 30)):
        generator.grow()
    kept = [name for name in generator.names[:-1] if generator.rng.random() < 0.4]
    lines = [
        *generator.lines,
        f"kept = [{', '.join([*kept, generator.names[-1]])}]",
        "terms = [np.sin(a + np.arange(np.size(a)).reshape(np.shape(a))) for a in kept]",
        "return sum(np.sum(term) for term in terms), kept",
    ]
    return "def f(x):\n" + "".join(f"    {line}\n" for line in lines), generator.x
