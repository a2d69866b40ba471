"""Process-wide patches come off again, whoever leaves first."""

from types import SimpleNamespace

import pytest

from compile_explorer.torch_private.patching import SharedPatches, replaced


def test_patches_stay_until_the_last_holder_has_left():
    owner = SimpleNamespace(value="usual")
    patches = SharedPatches(lambda: [replaced(owner, "value", "ours"), replaced(owner, "new", "ours")])
    first = patches.held()
    first.__enter__()
    with patches.held():
        first.__exit__(None, None, None)
        assert vars(owner) == {"value": "ours", "new": "ours"}
    assert vars(owner) == {"value": "usual"}


def test_a_patch_that_the_user_has_made_since_stays():
    owner = SimpleNamespace(value="usual")
    with replaced(owner, "value", "ours"):
        owner.value = "the user's"
    assert owner.value == "the user's"


def test_patches_that_fail_halfway_come_off():
    def patches():
        yield replaced(owner, "value", "ours")
        raise LookupError

    owner = SimpleNamespace(value="usual")
    with pytest.raises(LookupError), SharedPatches(patches).held():
        pass
    assert owner.value == "usual"
