from tests.released import surface


def test_nothing_public_has_gone_or_changed():
    assert sorted(set(surface.pinned()) - set(surface.current())) == []


def test_all_that_is_public_is_pinned():
    assert sorted(set(surface.current()) - set(surface.pinned())) == [], surface.__doc__
