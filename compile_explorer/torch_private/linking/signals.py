"""How linking gives up. Those that pass through Dynamo are no `Exception`, which it would wrap."""


class Unlinkable(BaseException):
    """The call cannot run as one graph. The text says why."""


class Unrepeatable(Exception):
    """A block's trace holds for that block alone. The text says why."""


class Misfit(BaseException):
    """Half-way through a copy of a block's trace, the cache answered otherwise. The model is traced again."""
