import copy
import functools
import inspect
import pickle
import types

import pytest

from gpu_callbacks.model.patch import Patch


class Counter:
    def double(self, number):
        return 2 * number


def plus(amount):
    return lambda original, *args: original(*args) + amount


@pytest.fixture(params=["object", "class", "module"])
def patched(request):
    """The owner to patch, and what a program calls `double` on."""
    if request.param == "module":
        module = types.ModuleType("module")
        module.double = lambda number: 2 * number
        return module, module
    counter = Counter()
    return (Counter if request.param == "class" else counter), counter


@pytest.mark.parametrize(("order", "between"), [((0, 1), 104), ((1, 0), 14)])
def test_patches_are_undone_in_any_order(patched, order, between):
    owner, user = patched
    before = dict(vars(owner))
    patches = [Patch(owner, "double", plus(10)), Patch(owner, "double", plus(100))]
    assert user.double(2) == 114
    patches[order[0]].undo()
    assert user.double(2) == between
    patches[order[1]].undo()
    assert dict(vars(owner)) == before


def test_a_wrapper_that_the_program_added_later_stays(patched, monkeypatch):
    owner, user = patched
    monkeypatch.setattr(Counter, "double", Counter.double)  # put back when the test ends
    with Patch(owner, "double", plus(10)):
        ours = owner.double
        owner.double = functools.wraps(ours)(lambda *args: -ours(*args))
        assert user.double(2) == -14
    assert user.double(2) == -4


def test_a_patched_method_keeps_its_signature():
    with Patch(Counter, "double", plus(10)):
        assert str(inspect.signature(Counter().double)) == "(number)"


def test_a_copy_of_a_patched_object_is_not_patched():
    counter = Counter()
    with Patch(counter, "double", plus(10)):
        assert [one.double(2) for one in (copy.deepcopy(counter), pickle.loads(pickle.dumps(counter)))] == [4, 4]
