"""Lists of many objects, and of many lists. One code serves for them all."""

import dataclasses
import enum

import numpy as np
import pytest
from loop_checks import POINTS, assert_agrees, assert_compiled, assert_right, noting

import pyjdiff as pjd
from pyjdiff._trace.capturing import Loops

#: More than could each be given code of their own.
MANY = 70
DATA = np.random.default_rng(2).uniform(0.5, 1.5, (MANY, 2))


class Thing:
    drag = 0.9

    def __init__(self, **attributes):
        for name, value in attributes.items():
            setattr(self, name, value)

    def move(self, force):
        self.v = self.drag * self.v + force
        self.x += 0.1 * self.v


@dataclasses.dataclass(slots=True)
class Cell:
    level: float
    hits: int = 0


class Health(enum.Enum):
    WELL, ILL = 1, 2


def follow_the_leader(x):
    shared = Thing(gain=x[0])
    cars = [Thing(x=a, v=b * x[1], driver=shared) for a, b in DATA]
    first = cars[0]
    for _ in range(4):
        for i, car in enumerate(cars):
            car.move(car.driver.gain * np.sin(cars[i - 1].x - car.x))
        first.x += x[2]
    return sum(car.x**2 for car in cars) + first.v


def pairs(x):
    bodies = [Thing(x=a * x[0], v=0.0) for a, _ in DATA]
    for _ in range(2):
        for p in bodies:
            others = [q for q in bodies if q is not p]
            p.move(sum(x[1] / (1 + (p.x - q.x) ** 2) for q in others if q != bodies[0]))
    return bodies[3].x * bodies[-1].v


def slots_and_a_choice(x):
    cells = [Cell(a) for a, _ in DATA]
    for d, _ in DATA[:20]:
        lowest = cells[0]
        for cell in cells[1:]:
            if cell.level < lowest.level:
                lowest = cell
        lowest.level += 0.1 * d
        lowest.hits += 1
    return sum(cell.level * x[cell.hits % 6] ** 2 for cell in cells) + lowest.level


def springs(x):
    nodes = [Thing(x=a, v=0.0) for a, _ in DATA]
    links = [Thing(a=a, b=b, k=x[i % 3]) for i, (a, b) in enumerate(zip(nodes[::2], nodes[1::2]))]
    braces = [(a, b, 0.1) for a, b in zip(nodes, nodes[2:])]
    for _ in range(3):
        for link in links:
            link.a.move(link.k * (link.b.x - link.a.x))
        for a, b, k in braces:
            b.v -= k * (b.x - a.x)
    return sum(node.x * node.v for node in nodes)


def states(x):
    people = [Thing(kind="ab"[i % 2], health=Health.WELL, dose=0.0, note=None) for i in range(MANY)]
    total = 0.0
    for day in range(5):
        for person, (a, _) in zip(people, DATA):
            if person.health is Health.ILL:
                person.dose += x[0] if person.kind == "a" else x[1] * person.dose
                person.note = "treated"
            elif a * day > 3:
                person.health, person.kind = Health.ILL, "c" if a > 1.4 else person.kind
            total += person.dose + x[2]
    return total * sum(p.note == "treated" for p in people) + sum(p.kind == "c" for p in people)


def neighbours(x):
    nodes = [Thing(x=a * x[0], v=0.0) for a, _ in DATA]
    for i, node in enumerate(nodes):
        node.near = nodes[max(i - i % 4, 0) : i]
    for _ in range(3):
        for node in nodes:
            for other in node.near:
                node.move(x[1] * (other.x - node.x) / len(node.near))
    return sum(node.x**3 for node in nodes)


def arrays_in_place(x):
    positions = DATA * x[0]
    bodies = [Thing(x=row, v=np.zeros(2)) for row in positions]
    for _ in range(3):
        for p, q in zip(bodies[::2], bodies[1::2]):
            p.v += x[1] * (q.x - p.x)
            q.x[0] -= p.v[1]
    return np.sum(positions**2) + bodies[5].v[0]


def arrays_replaced(x):
    bodies = [Thing(x=row * x[0], old=row) for row in DATA]
    kept = bodies[0].x
    for _ in range(3):
        for p in bodies[1:]:
            new = 2 * p.x - p.old + x[1] * np.sin(p.x)
            p.old, p.x = p.x, new
    kept *= 2
    return sum(p.x @ p.old for p in bodies)


def arrays_both_ways(x):
    bodies = [Thing(x=row * x[0], force=np.zeros(2)) for row in DATA]
    for _ in range(3):
        for p in bodies:
            p.force = np.zeros(2)
        for p, q in zip(bodies[::2], bodies[1::2]):
            pull = x[1] * (q.x - p.x)
            p.force += pull
            q.force -= pull
        for p in bodies:
            p.x = p.x + 0.1 * p.force
    bodies[2].force += 1
    return sum(p.x @ p.force for p in bodies)


def table(x):
    best = [[0] * 20 for _ in range(MANY)]
    last = best[-1]
    for i in range(1, MANY):
        row = best[i]
        for j in range(1, len(row)):
            row[j] = max(best[i - 1][j], 0.9 * row[j - 1]) + np.sin(x[j % 6] * DATA[i, 0])
    total = 0.0
    for row in best:
        total += row[-1] * row[3]
    return total + last[7] + np.array(best)[5, 6] + best[9][9]


def graph(x):
    edges = [[(i * k + 1) % MANY for k in range(i % 4)] for i in range(MANY)]
    heat = DATA[:, 0] * x[0]
    for i in range(MANY):
        for j in edges[i]:
            heat[j] += x[1] * heat[i]
    return np.sum(heat**2)


def words(x):
    total = 0.0
    for word in ["up", "down", "up", None] * 30:
        total = total * x[0] + (x[1] if word == "up" else x[2] if word else 1.0)
    return total


@pytest.mark.parametrize(
    "f",
    [
        follow_the_leader, pairs, slots_and_a_choice, springs, states, neighbours, arrays_in_place,
        arrays_replaced, arrays_both_ways, table, graph, words,
    ],
)  # fmt: skip
def test_one_code_serves_for_all(f):
    notes = assert_agrees(f)
    # Python makes the objects. The loop with the most lines is the model's.
    own = [note for note in notes if note.loop[1] > f.__code__.co_firstlineno]
    longest = max(own, key=lambda note: note.last_line - note.loop[1]).loop
    assert_compiled([note for note in notes if note.loop == longest])


def holds_a_replaced_array(x):
    bodies = [Thing(x=row * x[0]) for row in DATA[:10]]
    total = 0.0
    for _ in range(3):
        for p in bodies:
            old = p.x
            p.x = old * x[1]
            p.x += 1
            total += old[0]
    return total


def share_an_array(x):
    bodies = [Thing(x=row * x[0]) for row in DATA[:10]]
    bodies[3].x = bodies[4].x
    for _ in range(3):
        for p in bodies:
            p.x *= x[1]
    return sum(p.x[0] for p in bodies)


def reads_the_base(x):
    positions, total = DATA[:10] * x[0], 0.0
    bodies = [Thing(x=row) for row in positions]
    for _ in range(3):
        for p in bodies:
            p.x *= x[1]
            total += positions[2, 1]
    return total


def leaves_a_view(x):
    bodies = [Thing(x=row * x[0]) for row in DATA[:10]]
    for p in bodies:
        p.x *= x[1]
        last = p.x
    bodies[-1].x += 1
    return last[0] * last[1]


def leaves_three_names(x):
    a, b = x[:2] * 1, x[2:4] * 1
    for i in range(5):
        a, b = (b, a) if i % 2 else (a * x[4], b)
        c = d = a
    d += 1
    return a[0] * b[1] * c[1]


def holds_the_first_array(x):
    bodies = [Thing(x=row * x[0]) for row in DATA[:10]]
    first = bodies[2].x
    for _ in range(5):
        for p in bodies:
            p.x += x[1]
            p.x = p.x * x[2]
    return first[0] * bodies[2].x[0]


def holds_a_dict(x):
    things = [Thing(x=a, v=0.0) for a, _ in DATA[:10]]
    attributes, total = vars(things[4]), 0.0
    for thing in things:
        thing.move(x[0])
        total += attributes["x"]
    return total


def grows(x):
    things = [Thing(x=a, v=0.0, path=[0.0]) for a, _ in DATA[:10]]
    for _ in range(3):
        for thing in things:
            thing.move(x[0])
            thing.path.append(thing.x)
        things.append(Thing(x=things[-1].x, v=x[1], path=[1.0]))
    return sum(sum(thing.path) for thing in things)


def repeats_a_row(x):
    rows = [[0.0] * 3 for _ in range(10)] * 2
    for i in range(20):
        rows[i][1] += x[i % 6] * (1 + rows[i - 1][1])
    return rows[2][1] * rows[12][1]


@pytest.mark.parametrize(
    "f",
    [
        holds_a_replaced_array, share_an_array, reads_the_base, leaves_a_view,
        leaves_three_names, holds_the_first_array, holds_a_dict, grows, repeats_a_row,
    ],
)  # fmt: skip
def test_other_names_see_every_change(f):
    assert_agrees(f)


def test_outside_objects_are_read_and_changed_on_every_call():
    def simulation():
        things = [Thing(x=a, v=0.0) for a, _ in DATA]

        def f(x):
            for _ in range(20):
                for thing in things:
                    thing.move(x[0] - thing.x)
            return things[7].x

        return things, f

    (things, f), (expected, plain) = simulation(), simulation()
    compiled = pjd.jit(f)
    with noting(Loops.LONG) as notes:
        for x in POINTS:
            assert compiled(x) == pytest.approx(plain(x), 1e-12)
            things[7].v = expected[7].v = 3.0
    assert_compiled(notes)
    np.testing.assert_allclose([t.x for t in things], [t.x for t in expected], 1e-12)


def test_the_size_of_a_trace_follows_the_rows_of_a_table_and_not_its_entries():
    def f(x):
        best = [[0.0] * 200 for _ in range(40)]
        for i in range(1, 40):
            for j in range(1, 200):
                best[i][j] = 0.5 * (best[i - 1][j] + best[i][j - 1]) + x[0] * x[1]
        return best[-1][-1]

    assert_right(f, POINTS[0], pjd.value_and_grad(f)(POINTS[0]))
    assert len(str(pjd.trace(f, POINTS[0])).splitlines()) < 500
