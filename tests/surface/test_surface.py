"""What has been released stays, and nothing becomes public by accident."""

import pytest
from surface.listing import list_surface, read_released


@pytest.fixture(scope="module")
def current(tiny):
    return list_surface(tiny.folder)


def lacking(surface, wanted):
    owners = {owner: "all of it" for owner in wanted if owner not in surface}
    return owners | {
        owner: names - surface[owner] for owner, names in wanted.items() if names - surface.get(owner, names)
    }


def test_nothing_released_has_disappeared(current):
    assert lacking(current, read_released()) == {}


def test_no_released_function_has_a_new_required_parameter(current):
    for owner, released in read_released().items():
        if owner.endswith("()"):
            new = {name for name in current[owner] - released if name.isidentifier()}
            assert {name for name in new if f"{name}?" not in current[owner]} == set(), owner


def test_whatever_is_public_is_listed(current):
    assert lacking(read_released(), current) == {}, "Make it private, or see surface/listing.py for how to list it."
