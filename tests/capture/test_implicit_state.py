"""`jit` follows the state of methods that Python calls with no call in sight."""

import bisect
import collections
import contextlib
import enum
import heapq
import io
import operator
import types

import pytest

import pyjdiff as pjd

STATE = types.SimpleNamespace(gain=2.0)


def is_high(*_):
    return STATE.gain > 2.5


class Key:
    """It is equal to anything while the gain is high."""

    __eq__ = __lt__ = is_high

    def __hash__(self):
        return 1


class Tag:
    def __repr__(self):
        return "high" if is_high() else "low"


class Meta(type):
    __eq__ = is_high

    def __hash__(cls):
        return 1


class Kind(metaclass=Meta):
    pass


class Base:
    def __init_subclass__(cls):
        cls.gain = STATE.gain


class Idle(type):
    def __init__(cls, *_):
        pass


class Named:
    def __set_name__(self, owner, _):
        owner.gain = STATE.gain


class Failure(Exception):
    def __init__(self):
        self.gain = STATE.gain


class Resource:
    gain = 0.0

    def close(self, *_):
        self.gain = STATE.gain


class Level(enum.Enum):
    LOW = 0
    __eq__, __hash__ = is_high, Key.__hash__


class Sink(list):
    def write(self, *_):
        self.gain = STATE.gain

    insert = write


class Disguised:
    __class__ = property(lambda _: int if is_high() else str)


class Preparing(type):
    @classmethod
    def __prepare__(cls, *_):
        return {"gain": STATE.gain}


KEY, TAG = Key(), Tag()
BY_KEY, BY_NUMBER, BY_CLASS, KEYS = {KEY: 5.0}, {1: 5.0}, {Kind: 5.0}, {KEY}


def subclass():
    class Derived(Base):
        pass

    return Derived.gain


def with_descriptor():
    class Holder:
        field = Named()

    return Holder.gain


def raised():
    try:
        raise Failure
    except Failure as error:
        return error.gain


def cause():
    try:
        raise ValueError from Failure
    except ValueError as error:
        return error.__cause__.gain


def closed():
    with contextlib.closing(Resource()) as resource:
        pass
    return resource.gain


def stacked(enter):
    resource = Resource()
    with contextlib.ExitStack() as stack:
        enter(stack, resource)
    return resource.gain


def subscripted(table, key):
    try:
        return table[key]
    except KeyError:
        return 1.0


def stored(first, second):
    table = {}
    table[first] = table[second] = 0
    return len(table)


def prepared():
    class Made(metaclass=Preparing):
        pass

    return Made.gain


def merged():
    table = {1: 0}
    table |= [(Key(), 0)]
    return len(table)


def pushed():
    heap = [first := Key()]
    heapq.heappush(heap, Key())
    return heap[0] is first


MODULES = {module.__name__: module for module in (bisect, collections, io, operator)}
FACTORS = """
BY_KEY.get(1, 1.0); subscripted(BY_KEY, 1); 1 in BY_KEY; 1 in KEYS; 1 in BY_KEY.keys()
BY_NUMBER.get(Key(), 1.0); subscripted(BY_NUMBER, Key()); Key() in BY_NUMBER
{Key(): 5.0}.get(1, 1.0); subscripted({Key(): 5.0}, 1); 1 in {Key(): 0}; 1 in {Key()}
len({Key(), Key()}); len({Key(): 0, Key(): 1}); len({Key() for _ in "ab"}); len({KEY: 0, 1: 1})
len({Key(): 0 for _ in "ab"}); len(dict([(Key(), 0), (Key(), 1)])); len({*[Key(), Key()]})
len(set([Key(), Key()])); len(dict.fromkeys([Key(), Key()])); len(collections.Counter([KEY, 1]))
stored(Key(), Key()); stored(1, KEY); len({**BY_KEY, 1: 0}); len(BY_KEY | BY_NUMBER); pushed()
len(BY_KEY.copy() | {1: 0}); dict(BY_KEY).get(1, 1.0); {**BY_KEY}.pop(1, 1.0)
len(repr(Tag())); len(str(TAG)); len(f"{Tag()}"); len(f"{TAG!r}"); len("%r" % Tag())
len(repr([Tag()])); len("{}".format(TAG)); len(ascii(Tag())); len("%s" % (TAG,)); len(format(TAG))
len("".join(map(repr, [TAG]))); len(str(ValueError(Tag())))
Kind == 1; 1 != Kind; Kind in [1]; 1 in [Kind]; [Kind] == [1]; operator.eq(Kind, 1)
BY_NUMBER.get(Kind, 1.0); BY_CLASS.get(1, 1.0); len({Kind, 1}); [1].count(Kind); Kind in BY_NUMBER
{1: 5.0}.get(Kind, 1.0); subscripted({1: 5.0}, Kind); Kind in {1: 0}; len({(Kind,): 0, (1,): 0})
{1: 5.0}.get(Level.LOW, 1.0); 1 in [Level.LOW]
subclass(); type("Derived", (Base,), {}).gain; Idle("Derived", (Base,), {}).gain; with_descriptor()
types.new_class("Derived", (Base,)).gain; type("Holder", (), {"field": Named()}).gain
raised(); cause(); closed(); stacked(lambda s, r: s.callback(r.close))
stacked(lambda s, r: s.enter_context(contextlib.closing(r)))
prepared(); merged(); isinstance(Disguised(), int); (bisect.insort(s := Sink(), 1), s.gain)[1]
(print(1, file=(s := Sink())), s.gain)[1]; (print(Tag(), file=(s := io.StringIO())), s.tell())[1]
"""


@pytest.mark.parametrize("text", [x.strip() for x in FACTORS.strip().replace("\n", ";").split(";")])
def test_state_is_followed(text):
    factor = eval(f"lambda: {text}", globals() | MODULES)
    compiled, seen = pjd.jit(lambda x: x * factor()), set()
    for STATE.gain in 2.0, 3.0, 2.0:
        assert compiled(1.0) == factor()
        seen.add(factor())
    assert len(seen) > 1
