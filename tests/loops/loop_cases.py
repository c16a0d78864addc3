"""Functions of six numbers, each with a loop of some kind that must be captured whole."""

import collections
import dataclasses
import enum
import functools
import itertools
import math

import numpy as np
import scipy.special

import pyjdiff as pjd

DATA = np.random.default_rng(1).normal(size=24)
TABLE = np.random.default_rng(2).normal(size=(5, 6))
LIST = DATA.tolist()
CASES = []


def case(f):
    CASES.append(f)
    return f


# Iterating


@case
def zipped_enumerated_and_reversed(x):
    total = 0
    for i, (a, b) in enumerate(zip(reversed(x), DATA, strict=False), 2):
        total = 0.5 * total + a * b * i
    for j in reversed(range(1, 6, 2)):
        total += x[j] * x[-j]
    return total + i + j


@case
def rows_and_lists(x):
    total = 0.0
    for row, weight in zip(TABLE, LIST):
        for a, b in zip(row, reversed(x)):
            total += weight * math.sin(a * b)
    return total


@case
def list_of_pairs(x):
    total = 0.0
    for k, value in [(i % 6, d) for i, d in enumerate(LIST)]:
        total += x[k] ** 2 * value
    return total


@case
def comprehensions(x):
    squares = [v * v + d for v, d in zip(x, DATA) if d > -1]
    table = [x[i] * x[j] for i in range(6) for j in range(i)]
    return np.sum(np.array(squares) ** 2) + sum(table) + squares[-1] * len(table)


@case
def generator_into_sum(x):
    return sum(np.sin(x[i % 6] * d) for i, d in enumerate(DATA))


@case
def generators_inside(x):
    total = 0.0
    for d in DATA:
        total += sum(v * d for v in x) * max(v * d for v in x) + min((1.0, x[0], d), key=abs)
        total += math.prod(x[:2]) * any(v > d for v in x) + np.sum([v**2 for v in x])
    return total


@case
def triangle_with_varying_bounds(x):
    total = 0.0
    for i in range(6):
        for j in range(i + 1, 6):
            for k in range(j, i, -2):
                total += x[i] * x[j] / x[k]
    return total


@case
def bound_from_a_value(x):
    total = 0.0
    for v in x:
        for k in range(int(5 * v)):
            total += v**k
    return total


@case
def products_of_pools(x):
    total = 0.0
    for i, w, v in itertools.product(range(1, 6, 2), [0.5, -1.0], x):
        total = 0.9 * total + x[i] * w * v
    for i, j in np.ndindex(TABLE.shape):
        total = 0.9 * total + TABLE[i, j] * x[i] * x[j]
    for k, (i, j) in enumerate(itertools.product(range(3), repeat=2)):
        total += k * x[i] * x[j + 1]
    return total + i + j + sum(a * b * b for a, b in itertools.product(x, LIST))


@case
def products_inside_a_loop(x):
    total, y = 0.0, x * 1
    for t, d in enumerate(DATA[:8]):
        for i, v in itertools.product(range(t % 4), y):
            y[i] = np.sin(y[i] + d * v)
        for di, dj in itertools.product((-1, 1), repeat=2):
            total = 0.9 * total + TABLE[2 + di, 2 + dj] * y[di]
        for i, j in np.ndindex(2, t % 3):
            total = 0.9 * total + y[i] * y[j + 2]
    return total


@case
def combinations_of_two(x):
    total = 0.0
    for i, j in itertools.combinations(range(24), 2):
        total = 0.99 * total + DATA[i] * x[j % 6] ** 2
    for t in range(7):
        for a, b in itertools.combinations(x[:t], 2):
            total = 0.9 * total + a * b * b
        for a, b in itertools.combinations([x[0], x[1], 2.0], 2):
            total += a / b
    return total


@case
def neighbouring_pairs(x):
    total, y = 0.0, x * 1
    for a, b in itertools.pairwise(DATA):
        total += (b - a) * np.sin(a * x[0])
    for a, b in itertools.pairwise(x):
        total += a * b * b
    for d in LIST[:8]:
        for i, (a, b) in enumerate(itertools.pairwise(y)):
            y[i + 1] = np.sin(a + d * b)
        total += y[5] * all(a < b + 1 for a, b in itertools.pairwise(y))
    return total


@case
def counting(x):
    total = 0.0
    for k in itertools.count(3, 2):
        for n in itertools.count():
            if n * x[1] > 2:
                break
        total += x[0] * n / k
        if total > 2 or k > 90:
            break
    for k, d in zip(itertools.count(-2), DATA):
        total += k * d * x[2]
    return total


@case
def range_whose_step_changes(x):
    total = 0.0
    for t, d in enumerate(DATA):
        step = 1 + t % 3 if d > 0 else -1 - t % 2
        for i in range(t % 6, 3, step):
            total = 0.9 * total + x[i] * d
    return total


@case
def exact_sums(x):
    total = 0.0
    for d in DATA:
        total += math.fsum(v * v * d for v in x) + x[0] * math.fsum([1e20, d, -1e20])
    return total


@case
def mapped_filtered_and_starred(x):
    total = 0.0
    for d in DATA:
        first, *middle, last = x * d
        a, b = map(math.sin, (first, last))
        total += a * middle[1] + b * len(middle) + sum(map(lambda u, v: u * v, x, middle))
        total += sum(filter(lambda v: v > 0.5, x))
    return total


# Branches


@case
def break_continue_and_else(x):
    total = 0.0
    for i in range(6):
        for d in DATA:
            if d < -x[i]:
                continue
            if d > 2 * x[i]:
                total *= 0.9
                break
            total += d * x[i]
        else:
            total -= x[i]
    return total


@case
def search_that_ends_early(x):
    level = 0.0
    for i, d in enumerate(DATA):
        level += abs(d) * x[i % 6]
        if level > 5:
            break
    else:
        level = -level
    return level * i


@case
def return_from_a_nest(x):
    total = 0.0
    for i in range(20):
        for v in x:
            total += v * v
            if total > 7:
                return total * v + i
    return -total


def _first_above(values, limit):
    for i, v in enumerate(values):
        if v > limit:
            return i, v
    return -1, limit


@case
def return_from_a_called_loop(x):
    total = 0.0
    for d in DATA:
        i, v = _first_above(x, d)
        total += v * x[i]
    return total


@case
def logic_and_chains(x):
    total = 0.0
    for d in DATA:
        if (0 < d < x[0] and not d > x[1]) or -x[2] < d <= -0.1:
            total += d * x[3]
        elif d > 1 or (total > 0 and d < -1):
            total -= x[4]
        total += (d > 0 and x[5]) or x[1]
        total += max(d, x[0], 0) * min(x[1], d) + (x[2] if d > x[3] else 2)
    return total


@case
def while_loops(x):
    level, count = x[0], 0
    while 0 < level < 30 and count < 50:
        count += 1
        if count % 3 == 0:
            continue
        level = level * (1 + x[count % 6]) + 0.1
    return level / count


@case
def none_until_set(x):
    before, best, total = None, None, 0.0
    for d in DATA:
        now = np.sin(d * x[0]) + x[1]
        if before is not None:
            total += now * before
        if best is None or now > best:
            best = now
        before = now
    return total + best


class Mode(enum.Enum):
    IDLE, BUSY = range(2)


@case
def state_machine(x):
    phase, mode, heat = "warming", Mode.IDLE, 0.0
    for d in DATA:
        if phase == "warming":
            heat += x[0]
            phase = "cooling" if heat > 2 * x[1] else phase
        elif phase in ("cooling", "resting"):
            heat -= x[2] * abs(d)
            if heat < 0:
                phase, mode = "warming", Mode.BUSY if mode is Mode.IDLE else Mode.IDLE
        heat += 0.01 * x[3] * mode.value
    return heat


@case
def assertions_and_handlers(x):
    total = 0.0
    for d in DATA:
        assert x[0] > 0, f"{x[0]} is not positive"
        if x[1] < 0:
            raise ValueError(x[1])
        try:
            total += math.log(x[2] + d * d)
        except ValueError:
            total = 0.0
    return total


# Indices


@case
def indices_from_values(x):
    grid = np.zeros(8)
    for d in DATA:
        place = abs(d * x[0]) % 1 * 7
        cell = math.floor(place)
        grid[cell] += (cell + 1 - place) * x[1]
        grid[round(place)] *= x[2]
        grid[np.argmin(abs(x - d))] += x[np.argmax(x * d)]
    return grid @ DATA[:8]


@case
def counts_in_integer_arrays(x):
    counts, seen = np.zeros(6, int), np.zeros(6, bool)
    for d in DATA:
        k = int(abs(d) * x[0] * 3) % 6
        counts[k] += 1
        seen[k] = True
    return np.sum(counts * x**2) + np.sum(x * seen)


@case
def slices_that_change(x):
    y = np.sin(TABLE * x)
    for i in range(5):
        y[i, i:] *= y[:i, 0].sum() + 1
        y[i, :i] = y[i, 5 : 5 - i : -1] - np.mean(y[i:, 1:])
        y[i + 1 :, i] += y[i + 1 :, :i] @ y[i, :i] + np.max(y[i, : i + 1])
    return np.sum(np.cos(y))


@case
def windows(x):
    total, signal = 0.0, DATA * x[0]
    for i in range(19):
        total += np.std(signal[i : i + 6] * x) + np.dot(
            signal[max(0, i - 3) : i], DATA[max(0, i - 3) : i]
        )
    return total


@case
def gram_schmidt(x):
    a = (TABLE * x).T.copy()
    for i in range(5):
        a[:, i] /= np.linalg.norm(a[:, i])
        a[:, i + 1 :] -= np.outer(a[:, i], a[:, i] @ a[:, i + 1 :])
    return np.sum(a**3)


@case
def index_arrays_and_masks(x):
    y, order = x.copy(), np.array([3, 0, 5, 3])
    for d in DATA:
        y[order] = y[order[::-1]] * 0.9 + d
        np.add.at(y, order, 0.1 * x[:4])
        y[y < -0.5] = -0.5
        y = np.where(y > 1, np.sqrt(abs(y)), y)
    return y @ x


@case
def overlapping_writes(x):
    y = x.copy()
    for d in DATA[:9]:
        y[1:] = y[:-1] * x[1:] + d
        y[:-1] += y[1:] * 0.1
        y[::-1] = np.sin(y)
        y *= y[0]
        y[0], y[5] = y[5], y[0]
    return y.sum()


@case
def shifts_and_numbered_keys(x):
    total, k, weights = 0.0, 0, {3: x[0], 0: x[1], 1: 2.0, 2: x[2]}
    for t, d in enumerate(DATA):
        k = ((k << 1) + t) % 11
        total += x[k >> 1] * (1 << t % 5) * d + (-k >> t % 3) * weights[k % 4] ** 2
    return total


@case
def masks(x):
    total, y, table = 0.0, x * 1, TABLE * x
    for d in DATA:
        chosen = y > d
        total += (
            np.sum(y[chosen] ** 2) + len(y[~chosen]) * x[0] + table[table > d] @ table[table > d]
        )
        y[chosen] *= 0.9
        y[~chosen] = np.sin(x[~chosen] + d)
        (positions,) = np.where(x > d)
        total += np.sum(y[positions] * positions) + table[table[:, 0] > d].sum()
    return total


@case
def statistics_of_a_growing_slice(x):
    total, y = 0.0, np.sin(DATA * x[0]) + x[1]
    for i in range(2, 12):
        total += np.var(y[:i]) + y[:i].std(ddof=1) + np.prod(y[:i]) + np.cumsum(y[:i]) @ DATA[:i]
        total += np.cumprod(y[:i])[-1] + np.sum(y[:i, None] * x, axis=(0, 1))
        pairs = y[: 2 * i].reshape(-1, 2)
        total += pairs.var(axis=0) @ x[:2] + pairs.T.ravel() @ DATA[: 2 * i] + pairs.flatten()[i]
        pairs[0, 1] *= 0.9
    return total + y[1]


@case
def array_that_grows(x):
    history = np.array([])
    for d in DATA:
        history = np.append(history, d * x[0] + x[1] * np.sin(history.sum()))
    return history @ history


@case
def results_into_out(x):
    y = x * 1
    for d in DATA:
        np.multiply(y, 0.9, out=y)
        np.add(y[:3], np.sin(d * x[3:]), out=y[3:])
    return y @ x


# Arrays as state


@case
def swapped_buffers(x):
    now, later = np.zeros(6), np.zeros(6)
    first = now
    now[1:] = x[1:]
    for _ in range(7):
        later[1:-1] = now[1:-1] + x[0] * (now[2:] - 2 * now[1:-1] + now[:-2])
        now, later = later, now
    later[2] = 5.0
    return now @ x + first @ first


@case
def rotating_new_arrays(x):
    before = now = x * 1
    for d in DATA[:10]:
        after = 0.9 * np.sin(now) - 0.3 * before + d
        after[0] = 0
        before, now = now, after
    return now @ before


@case
def arrays_chosen_by_a_branch(x):
    a, b = x.copy(), x[::-1].copy()
    for d in DATA:
        target = a if d > x[0] - 0.5 else b
        target *= 0.9
        target[2] += d * x[1]
        b = b + 0.1 if d > 1 else b
    return a @ b + target[0]


@case
def views_from_before_the_loop(x):
    u, plain = np.sin(x), np.arange(6.0)
    inner, left, odd, start = u[1:-1], u[:-2], plain[::-2], plain[:2]
    for d in DATA[:9]:
        inner += 0.1 * left * d
        u[0] = inner[-1] * start[1]
        odd *= np.cos(u[:3])
    return u @ x + plain @ x + odd[0]


@case
def best_row_is_a_view(x):
    table, best, least = TABLE * x, None, np.inf
    for row in table:
        if (size := row @ row) < least:
            best, least = row, size
    table += x[0]
    return best.sum() * least


@case
def small_matrices(x):
    mean, spread, total = np.zeros(2), np.eye(2), 0.0
    move = np.array([[1, x[0]], [0, x[1]]])
    for d in DATA[:8]:
        mean, spread = move @ mean, move @ spread @ move.T + np.diag(x[2:4])
        noisy, miss = spread + x[4] * np.eye(2), np.array([d, -d]) - mean
        gain = spread @ np.linalg.inv(noisy)
        total += miss @ np.linalg.solve(noisy, miss) + np.log(np.linalg.det(noisy))
        mean, spread = mean + gain @ miss, spread - gain @ spread
    return total


@case
def many_library_functions(x):
    y = x.copy()
    for d in DATA[:6]:
        y = np.roll(y, 1) * 0.5 + np.concatenate([y[3:], np.cross(y[:3], x[3:])]).clip(-1, 1) * 0.3
        y += 0.1 * np.cumsum(np.sort(y)) - np.interp(
            d, DATA[:6].cumsum() * 0 + np.arange(6) - 2.5, y
        )
        y = (
            scipy.special.expit(y)
            + 0.1 * np.einsum("ij,j->i", TABLE, y).mean()
            + y.reshape(2, 3).T.ravel() * 0.1
        )
        y[0] += (
            scipy.special.logsumexp(y) * 0.1
            + math.erf(y[1])
            + math.hypot(y[2], d)
            + np.fft.rfft(y).real[1] * 0.01
        )
    return y @ x


@case
def complex_numbers(x):
    wave, amplitudes = 1 + 0j, np.ones(6, complex)
    for d in DATA[:10]:
        wave *= np.exp(1j * x[0] * d) * 0.9 + complex(x[1], x[2]) * 0.1
        amplitudes = amplitudes * np.exp(1j * x * d) + 0.1 * wave.conjugate()
    return abs(wave) ** 2 + np.sum(amplitudes.imag)


@case
def arrays_that_grow(x):
    values = x[:1]
    for d in DATA[:7]:
        values = np.concatenate([values, np.sin(values[-1:] * d) + x[1]])
        values = values + np.arange(len(values)) * x[2] * 0.01
    return values @ values


@case
def stopped_gradient(x):
    total = 0.0
    for d in DATA:
        total += x[0] * d + 0 * pjd.stop_gradient(x[1] * x)[2]
    return total


# Objects


@dataclasses.dataclass
class Tank:
    level: float
    rate: float = 0.1

    @property
    def outflow(self):
        return self.rate * self.level**2

    def step(self, inflow, *, dt=0.1):
        self.level += dt * (inflow - self.outflow)


class LeakyTank(Tank):
    leak = 0.01

    def step(self, inflow, **options):
        super().step(inflow, **options)
        if self.level > 1:
            self.level -= self.leak
            return


@case
def objects_in_a_list(x):
    tanks = [Tank(x[0]), LeakyTank(x[1], x[2]), Tank(0.0, x[3])]
    for d in DATA:
        flow = abs(d)
        for tank in tanks:
            tank.step(flow, dt=0.2)
            flow = tank.outflow
        tanks[int(abs(d) * x[4] * 5) % 3].level *= 0.9
    return sum(tank.level for tank in tanks)


@dataclasses.dataclass(frozen=True, slots=True)
class Vector:
    x: float
    y: float

    def __add__(self, other):
        return Vector(self.x + other.x, self.y + other.y)

    def __rmul__(self, factor):
        return Vector(factor * self.x, factor * self.y)


State = collections.namedtuple("State", "place speed")


@case
def new_objects_in_every_step(x):
    state = State(Vector(x[0], x[1]), Vector(0.0, x[2]))
    for _ in range(12):
        speed = state.speed + -0.1 * state.place
        state = State(state.place + 0.1 * speed, speed)._replace(speed=0.99 * speed)
    return state.place.x * state.speed.y


@case
def dicts(x):
    stocks, rates = {"s": 0.99, "i": 0.01, "r": 0}, {"catch": x[0] * 2, "heal": x[1] / 3}
    for _ in range(20):
        flows = {
            "s": -rates["catch"] * stocks["s"] * stocks["i"],
            "r": rates.get("heal", 0) * stocks["i"],
        }
        flows["i"] = -sum(flows.values())
        for name, flow in flows.items():
            stocks[name] += 0.5 * flow
        rates = {name: 0.99 * rate for name, rate in rates.items()}
    return stocks["r"] * rates["heal"]


@case
def closures_and_partials(x):
    energy = 0.0

    def push(amount, scale=1.0):
        nonlocal energy
        energy = 0.9 * energy + amount * scale

    half = functools.partial(push, scale=x[0])
    for d in DATA:
        half((lambda v: v * d)(x[1]))
        push(*(d, x[2]))
    return energy


@case
def asking_for_classes(x):
    total, box = 0.0, Recorder()
    for t, d in enumerate(DATA):
        if type(d) is np.float64 and type(t) == int and type(box) is Recorder:  # noqa: E721
            total += d * x[0] * hasattr(x, "shape") + x[1] * hasattr(t, "__len__")
        total += x[2] * callable(case) + x[3] * callable(d) + x[4] * hasattr(box, "note")
        if hasattr(box, "level"):
            total += box.level * d
        if d > 0.5:
            box.level = x[5] * d
    return total


# Lists


@case
def list_of_records(x):
    history, level = [], 0.0
    for t, d in enumerate(DATA):
        level = np.tanh(level + d * x[0]) + (history[-1]["noise"] * x[1] if history else 0.0)
        history.append({"time": t, "level": level, "noise": d, "state": x * d})
    history[3]["level"] = x[2]
    assert list(history[5]) == ["time", "level", "noise", "state"]
    total = 0.0
    for record in history:
        total += record["level"] ** 2 * record["time"] + record["state"][3]
    return total


@case
def objects_in_pairs(x):
    a, b, c = bodies = Recorder(), Recorder(), Recorder()
    a.level, b.level, c.level = x[:3]
    for d in DATA[:8]:
        for one, other in itertools.combinations(bodies, 2):
            one.level += 0.1 * np.sin(other.level * d)
    for one, other in itertools.product(bodies, bodies):
        other.level += x[4] * np.sin(one.level)
    return a.level * b.level + c.level


RECORDS = [{"day": i % 6, "value": math.sin(i)} for i in range(80)]


@case
def records_from_outside(x):
    return sum((x[record["day"]] - record["value"]) ** 2 for record in RECORDS)


@case
def inserting_and_finding(x):
    total, recent, all_ = 0.0, [0.0] * 5, [1.0]
    for t, d in enumerate(DATA):
        recent.insert(0, recent[2] * 0.5 + d * x[0])
        recent.pop()
        all_.insert(t % 7 - 3, d * x[1])
        scores = [x[0] * d, x[1] - 0.7, -x[2] * d]
        total += x[scores.index(max(scores))] * recent[-1]
    return total + np.array(all_[1:]) @ DATA


@case
def lists_that_grow(x):
    levels, events, states = [x[0], 0.5], [], [x]
    for i, d in enumerate(DATA):
        levels.append(0.5 * levels[-1] - 0.2 * levels[i] + d * x[1])
        if levels[-1] > x[2]:
            events.append((i, levels[-1]))
        states.append(np.sin(states[-1] * d + 1))
    total = np.array(levels) @ np.array(levels) + np.stack(states).sum() + np.mean(levels[3:9])
    return total + sum(i * level for i, level in events) + len(events)


@case
def list_in_two_loops(x):
    values = []
    for d in DATA:
        values.append(d * x[0])
    for d in DATA:
        values.append(values[-3] * x[1] + d)
    total = 0.0
    for a, b in zip(values, DATA):
        total += a * b
    return total + values[40] + np.sum(values)


@case
def list_as_an_array(x):
    cells, state = [0.0] * 20, [x[0], x[1]]
    for i, d in enumerate(DATA):
        cells[i % 20] = cells[(3 * i) % 20] * x[2] + d
        state[0], state[1] = state[1], state[0] * 0.5 + cells[-1]
    return sum(cells) + state[0] * state[1]


@case
def rows_of_a_table_as_lists(x):
    before = [0.0] * 7
    for d in DATA[:8]:
        row = [d]
        for j in range(6):
            row.append(min(row[j], before[j + 1], before[j] + 0.013) + (x[j] - d) ** 2)
        before = row
    return before[-1]


@case
def queue(x):
    waiting, served = [], 0.0
    for d in DATA:
        waiting.append(d * x[0])
        if len(waiting) > 3 or d > x[1]:
            served += waiting.pop(0) ** 2
    return served + len(waiting)


class Recorder:
    def __init__(self):
        self.rows = []

    def note(self, *values):
        self.rows.append([values[0], values[1] * 2])


@case
def history_in_an_attribute(x):
    recorder, level = Recorder(), 0.0
    for d in DATA:
        level = np.tanh(level + d * x[0])
        recorder.note(level, x[1] * level)
    assert isinstance(recorder.rows, list)
    return np.sum(np.array(recorder.rows) ** 2) + recorder.rows[3][1]


def first_of(values, default):
    for value in values:
        return value
    return default


@case
def inner_loops_that_never_repeat(x):
    total = 0.0
    for i in range(9):
        total += first_of(x[i:], 0.5 * total) + first_of([], x[0]) * first_of((x[1], 2.0), 0.0)
        for value in x[: i % 3]:
            total += value * value
            break
        else:
            total *= x[2]
    return total
