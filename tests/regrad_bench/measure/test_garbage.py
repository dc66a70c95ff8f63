"""Quick collections, which must leave the collector as they found it."""

import gc

from regrad_bench.measure.garbage import quick_collections


def is_frozen(thing):
    return not any(each is thing for each in gc.get_objects())


def test_only_the_outermost_block_freezes_and_thaws():
    gc.unfreeze()
    older = []
    with quick_collections():
        newer = []
        with quick_collections():
            assert (is_frozen(older), is_frozen(newer)) == (True, False)
        assert is_frozen(older)
    assert not is_frozen(older)


def test_a_callers_own_freeze_stays_as_it_is():
    older = []
    gc.freeze()
    newer = []
    with quick_collections():
        pass
    assert (is_frozen(older), is_frozen(newer)) == (True, False)
