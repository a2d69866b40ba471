"""NeMo's `module_selector`, put into our grammar so that it picks the modules that NeMo picks."""

import re

from torch import nn

from compile_explorer.errors import RecipeError, SelectorError, did_you_mean
from compile_explorer.recipes.sections import Reading
from compile_explorer.structure.selector_syntax import MAX_TERM, Selector, is_plain
from compile_explorer.structure.selectors import select_nodes
from compile_explorer.structure.tree import ModuleTree, Node, join
from compile_explorer.structure.wrappers import sole_model


def translate(reading: Reading, selector: str) -> Selector:
    if len(selector) > MAX_TERM:
        raise reading.error(f"module_selector has {len(selector):,} characters; the limit is {MAX_TERM:,}.")
    names = [] if selector in ("", "*") else selector.split(".")
    cut = next((index for index, name in enumerate(names) if "*" in name), len(names))
    names, wildcard, dropped = names[:cut], "".join(names[cut : cut + 1]), names[cut + 1 :]
    if dropped:
        reading.notices.append(
            f"module_selector={selector!r}: NeMo drops all after the first wildcard, so this plan compiles "
            f"{'.'.join([*names, wildcard])!r} whole. ce.Plan().compile({selector!r}) would read on."
        )
    ours = portable = _in_our_grammar(names, wildcard)
    if reading.tree is not None:
        ours = _fitted(reading, reading.tree, portable, names, wildcard)
    if ours is None:
        raise reading.error(f"NeMo reads {selector!r} as a regular expression. Pass model= to resolve it.")
    as_written = ".".join([*names, wildcard])
    if wildcard and portable != as_written and not _selects_the_same(reading.tree, ours, as_written):
        reading.notices.append(
            f"module_selector={selector!r}: NeMo matches {wildcard!r} at the start of a name, as a regular "
            f"expression, and our selectors match whole names. This plan selects {ours!r:.200}, as NeMo does."
        )
    return ours


def _in_our_grammar(names: list[str], wildcard: str) -> Selector | None:
    path = ".".join(names)
    if not wildcard:
        return (path or "@root") if is_plain(path) else [path]
    if not is_plain(path) or not re.fullmatch(r"[\w*-]+", wildcard):
        return None
    return join(path, re.sub(r"\*+", "*", f"{wildcard}*"))


def _selects_the_same(tree: ModuleTree | None, one: Selector, other: Selector) -> bool:
    try:
        return tree is not None and select_nodes(tree, one) == select_nodes(tree, other)
    except SelectorError:
        return False


def _fitted(
    reading: Reading, tree: ModuleTree, portable: Selector | None, names: list[str], wildcard: str
) -> Selector:
    """The most portable selector that picks NeMo's modules in this model."""
    root = _inside_trainer(tree)
    try:
        nodes = _nemo_matches(reading, tree, root.inner, names, wildcard)
    except RecipeError:
        if not names or names[0] not in root.children or root is root.inner:
            raise
        nodes = _nemo_matches(reading, tree, root, names, wildcard)  # Written for the PEFT wrapper.
    if containers := [node.path for node in nodes if not node.has_forward and node.children]:
        reading.notices.append(
            f"module_selector names the container {containers[0]!r}, which is never called, so NeMo compiles "
            "nothing there. This plan compiles its children."
        )
    from_the_top = _in_our_grammar([*filter(None, root.inner.path.split(".")), *names], wildcard)
    paths = [node.path for node in nodes]
    return next((s for s in (portable, from_the_top) if s and _selects_the_same(tree, s, paths)), paths)


def _inside_trainer(tree: ModuleTree) -> Node:
    module = tree.root.module
    held = tree.root.children.get("module") or tree.root.children.get("model")
    is_hugging_face = hasattr(type(module), "from_pretrained")
    is_trainer = hasattr(module, "training_step") or (
        not is_hugging_face and (not tree.root.has_forward or sole_model(module) is not None)
    )
    return held if held and is_trainer else tree.root


def _nemo_matches(
    reading: Reading, tree: ModuleTree, node: Node, names: list[str], wildcard: str
) -> list[Node]:
    for name in names:
        node = node if name in node.children else node.inner
        value = getattr(node.module, name, None)
        child = tree.node_of(value) if isinstance(value, nn.Module) else None
        if child is None:
            problem = "is no module" if hasattr(node.module, name) else "does not exist"
            raise reading.error(
                f"module_selector: {join(node.path, name)!r} {problem} in {tree.root.class_name}. "
                f"{did_you_mean(name, node.children)}"
            )
        node = child
    if not wildcard:
        return [node]
    try:
        pattern = re.compile(re.sub(r"\*+", ".*", wildcard))
    except (re.error, OverflowError, RecursionError) as error:
        raise reading.error(f"module_selector: {wildcard!r} is no regular expression: {error}.") from None
    matches = [child for name, child in node.inner.children.items() if pattern.match(name)]
    if not matches:
        raise reading.error(
            f"module_selector: {wildcard!r} matches no child of {node.path or 'the model'}. "
            f"{did_you_mean(wildcard, node.inner.children)}"
        )
    return matches
