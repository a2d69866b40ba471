"""Starting the default toolchain before anybody waits for it."""

from dataclasses import dataclass

from compile_explorer.plans.settings import Settings
from compile_explorer.protocol.context import Context
from compile_explorer.worker.stepping.toolchain import start_toolchains


@dataclass(frozen=True)
class WarmUpJob:
    plans = ()

    def run(self, context: Context) -> None:
        with context.exclusive():
            start_toolchains(context, [Settings()])
