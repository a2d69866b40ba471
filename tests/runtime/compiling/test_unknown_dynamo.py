"""A Dynamo that lacks a setting or a hook of ours is refused, since nobody knows what it does instead."""

from types import SimpleNamespace

import pytest
import torch
from torch._dynamo import config

import compile_explorer as ce
from compile_explorer.errors import BackendError
from compile_explorer.torch_private import support
from compile_explorer.torch_private.dynamo import frames
from tests.runtime.blocks import stack


def require_refusal(cause):
    support.why_unusable.cache_clear()
    try:
        with pytest.raises(BackendError, match=cause):
            ce.apply(stack(), ce.Plan.regional(backend="eager"))
    finally:
        support.why_unusable.cache_clear()


@pytest.mark.parametrize("name", [*frames._DYNAMO_SETTINGS, *frames._OTHER_SETTINGS])
def test_a_missing_setting_is_named(name, monkeypatch):
    monkeypatch.delitem(config._config, name)
    require_refusal(name)


def test_a_renamed_hook_is_named(monkeypatch):
    context = SimpleNamespace(callback=None, fullgraph=False, enter_exit_hooks=[])
    monkeypatch.setattr(torch._dynamo, "optimize", lambda *_, **__: context)
    require_refusal("call_on_enter")


def test_guard_collectives_are_seen_and_stay_on():
    assert not frames.is_set("enable_guard_collectives")
    torch.compiler.set_enable_guard_collectives(True)
    try:
        assert frames.is_set("enable_guard_collectives")
    finally:
        assert torch.compiler.set_enable_guard_collectives(False)
