"""Saving the plan, and asking before any file is written over."""

from collections.abc import Callable
from functools import partial
from os.path import expanduser, lexists

from compile_explorer.errors import FileError
from compile_explorer.files import FilePath
from compile_explorer.ui.editing.store import Store, action
from compile_explorer.ui.model.state import Offer


@action
def after_asking(store: Store, save: Callable[..., object], path: str) -> None:
    """Do the action `save`, but where `path` exists, only once the user has agreed."""
    if not path:
        raise FileError("The box is empty. Type a name to save under.")
    if lexists(expanduser(path)):  # noqa: PTH111  Path.expanduser raises on a name such as "~plan".
        overwrite = partial(save, store, path, overwrite=True)
        store.update(offer=Offer(f"{path} exists already. Write over it?", "Overwrite", overwrite, "Keep it"))
    else:
        save(store, path)


@action
def save_plan(store: Store, path: FilePath, *, overwrite: bool = False) -> None:
    store.state.plan.save(path, overwrite=overwrite)
    store.say(f"Saved the plan as {path}.")
