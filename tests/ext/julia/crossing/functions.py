"""The cross-language suite in Python. `functions.jl` has the same functions in Julia."""

import numpy as np

#: The shapes of each function's arguments, by its name.
SHAPES = {}
NUMBER, VECTOR, MATRIX, CUBE, RANK4 = (), (5,), (3, 4), (2, 3, 4), (2, 3, 4, 5)


def takes(*shapes):
    def register(f):
        SHAPES[f.__name__] = shapes
        return f

    return register


@takes(NUMBER)
def square(x):
    return x * x


@takes(NUMBER)
def damped_sine(x):
    return np.exp(-x) * np.sin(3 * x)


@takes(NUMBER, NUMBER)
def ratio(a, b):
    return a / (1 + b**2)


@takes(NUMBER, NUMBER)
def scalar_branch(a, b):
    return a * b if a > b else a + b**3


@takes(NUMBER, NUMBER)
def polar(a, b):
    return np.arctan2(a, b) + np.hypot(a, b)


@takes(NUMBER)
def newton_root(x):
    root = 1.0
    for _ in range(6):
        root = (root + (x + 2) / root) / 2
    return root


@takes(NUMBER, VECTOR)
def scaled(a, b):
    return a * b


@takes(NUMBER, NUMBER)
def pair_of_numbers(a, b):
    return a * b, a - b


@takes(VECTOR)
def sum_of_squares(x):
    return np.sum(x**2)


@takes(VECTOR, VECTOR)
def inner_product(a, b):
    return a @ b


@takes(VECTOR)
def two_norm(x):
    return np.linalg.norm(x)


@takes(VECTOR)
def softmax(x):
    e = np.exp(x - np.max(x))
    return e / np.sum(e)


@takes(VECTOR)
def logsumexp(x):
    return np.log(np.sum(np.exp(x)))


@takes(VECTOR)
def rosenbrock(x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


@takes(VECTOR)
def running_total(x):
    return np.cumsum(x)


@takes(VECTOR)
def product(x):
    return np.prod(x)


@takes(VECTOR)
def backwards(x):
    return x[::-1] * x


@takes(VECTOR)
def repeated_index(x):
    return x[[0, 2, 2, 4]]


@takes(VECTOR)
def positive_part(x):
    return x[x > 0]


@takes(VECTOR)
def in_order(x):
    return np.sort(x)


@takes(VECTOR, (3,))
def joined(a, b):
    return np.concatenate([a, b, a])


@takes(VECTOR, (3,))
def outer_product(a, b):
    return np.outer(a, b)


@takes(VECTOR, NUMBER)
def horner(a, b):
    total = 0 * b
    for coefficient in a:
        total = total * b + coefficient
    return total


@takes(VECTOR)
def recurrence(x):
    y = np.zeros_like(x)
    y[0] = x[0]
    for i in range(1, len(x)):
        y[i] = np.tanh(y[i - 1] + x[i])
    return y


@takes(VECTOR)
def halved_until_small(x):
    while np.sum(x**2) > 0.1:
        x = x / 2
    return x


@takes(VECTOR, VECTOR)
def unused_argument(a, b):
    return np.sin(a)


@takes((0, 3), (3,))
def of_nothing(a, b):
    return np.sum(a, axis=0) + b


@takes(MATRIX, (4, 2))
def matrix_product(a, b):
    return a @ b


@takes(MATRIX, (4,))
def matrix_vector(a, b):
    return a @ b


@takes(MATRIX)
def gram(x):
    return x.T @ x


@takes(MATRIX)
def transposed(x):
    return x.T


@takes(MATRIX)
def column_sums(x):
    return np.sum(x, axis=0)


@takes(MATRIX)
def row_maxima(x):
    return np.max(x, axis=1, keepdims=True)


@takes(MATRIX)
def centred(x):
    return x - np.mean(x, axis=0)


@takes(MATRIX, (3,))
def scaled_rows(a, b):
    return a * b[:, None]


@takes(MATRIX, (4,))
def scaled_columns(a, b):
    return a * b


@takes(MATRIX)
def column_major_reshape(x):
    return x.reshape(2, 6, order="F")


@takes(MATRIX)
def row_major_reshape(x):
    return x.reshape(2, 6)


@takes(MATRIX)
def corner(x):
    return x[1:, ::2]


@takes(MATRIX)
def two_elements(x):
    return x[0, 3] * x[2, 1]


@takes(MATRIX, (3, 2))
def side_by_side(a, b):
    return np.hstack([a, b])


@takes(MATRIX, (2, 4))
def on_top(a, b):
    return np.vstack([a, b])


@takes(MATRIX, (3,))
def overwritten_column(a, b):
    y = a.copy()
    y[:, 1] = b * a[:, 0]
    return y


@takes(MATRIX)
def write_through_view(x):
    y = x.copy()
    row = y[1]
    row *= x[0]
    return y


@takes(MATRIX)
def leaky_relu(x):
    return np.where(x > 0, x, 0.1 * x)


@takes(MATRIX)
def clipped(x):
    return np.clip(x, -0.5, 0.5)


@takes(MATRIX)
def softplus(x):
    return np.log1p(np.exp(x))


@takes(MATRIX, (3,))
def ridge(a, b):
    return np.linalg.solve(a.T @ a + np.eye(4), a.T @ b)


@takes(MATRIX)
def log_determinant(x):
    return np.linalg.slogdet(x @ x.T + np.eye(3))[1]


@takes(MATRIX)
def inverse(x):
    return np.linalg.inv(x @ x.T + np.eye(3)) @ x


@takes(MATRIX)
def cholesky_factor(x):
    return np.linalg.cholesky(x @ x.T + np.eye(3)).T @ x


@takes(MATRIX)
def singular_values(x):
    return np.linalg.svd(x, compute_uv=False)


@takes(MATRIX, (4, 3))
def trace_of_product(a, b):
    return np.trace(a @ b)


@takes(MATRIX, (4,), (3,))
def recurrent_cell(a, b, c):
    state = np.tanh(a @ b + c)
    return state, np.sum(state * c)


@takes(CUBE)
def cube_unchanged(x):
    return x


@takes(CUBE)
def cube_permuted(x):
    return x.transpose(2, 0, 1)


@takes(CUBE)
def cube_middle_sum(x):
    return np.sum(x, axis=1)


@takes(CUBE)
def cube_slice(x):
    return x[1, :, 1:3]


@takes(CUBE, (2, 3))
def cube_broadcast(a, b):
    return a * b[:, :, None]


@takes(CUBE)
def cube_running_total(x):
    return np.cumsum(x, axis=2)


@takes(CUBE, (2, 3, 1))
def cube_joined(a, b):
    return np.concatenate([a, b], axis=2)


@takes(CUBE)
def cube_reshaped(x):
    return x.reshape(6, 4, order="F")


@takes(RANK4)
def rank4_elementwise(x):
    return np.tanh(x) * x


@takes(RANK4)
def rank4_permuted(x):
    return x.transpose(1, 3, 0, 2)


@takes(RANK4)
def rank4_sums(x):
    return np.sum(x, axis=(0, 2), keepdims=True)


@takes(RANK4)
def rank4_slice(x):
    return x[:, 1, ::-1, 1:4]


@takes(RANK4, (1, 3, 1, 5))
def rank4_broadcast(a, b):
    return a + b * a


@takes(RANK4)
def rank4_pooled(x):
    return np.max(x, axis=3)


@takes(VECTOR, NUMBER)
def concrete_signature(a, b):
    return np.sum(a * a) * b


@takes(VECTOR)
def written_into_zeros(x):
    y = np.zeros(len(x) - 1)
    for i in range(len(y)):
        y[i] = x[i + 1] * x[i]
    return y


class Particle:
    def __init__(self, position, velocity):
        self.position, self.velocity = position, velocity


@takes(VECTOR)
def moved_particle(x):
    particle = Particle(x[0], x[1])
    for force in x:
        particle.velocity += 0.1 * (force - np.sin(particle.position))
        particle.position += 0.1 * particle.velocity
    return particle.position, particle.velocity


@takes(VECTOR)
def pushed(x):
    found = []
    for v in x:
        if v > 0:
            found.append(v**2)
        found.append(np.sin(v))
    return np.array(found)


@takes(VECTOR)
def totals_by_key(x):
    totals = {}
    for i, v in enumerate(x, 1):
        totals[i % 2] = totals.get(i % 2, 0.0) + v**2
    return totals[0] * totals[1]


@takes(VECTOR)
def kept_in_a_cell(x):
    total = [1.0]
    for v in x:
        total[0] = total[0] * v + 1
    return total[0]


@takes(MATRIX, (4,))
def product_in_place(a, b):
    return 2 * a @ b + 0.5


@takes(VECTOR, VECTOR)
def complex_response(a, b):
    z = np.sum((a + 1j * b) * np.exp(1j * a)) / (2 + 1j * b[0])
    return abs(z), np.imag(z**2)


@takes(VECTOR, NUMBER)
def long_loop_with_branches(a, b):
    state = b
    for i in range(1, 601):
        drive = a[i % 5]
        state += 0.01 * ((drive - state) ** 2 if drive > state else -(np.sin(state - drive) ** 2))
    return state


@takes(VECTOR)
def long_stencil(x):
    u = x.copy()
    for _ in range(600):
        u[1:-1] += 0.002 * (u[:-2] - 2 * u[1:-1] + u[2:] - u[1:-1] ** 3)
    return u


@takes(NUMBER, NUMBER)
def long_history(a, b):
    history = [a]
    while len(history) < 600:
        history.append(0.99 * history[-1] + 0.01 * np.cos(b * history[-1]))
    return sum(history) / 600
