"""A limit on the time that one grammar may add to a step of the engine, for which every request waits."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable


class GrammarTime:
    """Counts this thread's time on the processor, so that a busy machine refuses no more than an idle one."""

    def __init__(self) -> None:
        self.limit: float | None = None  # In seconds. Only a server sets it.
        self._spent: dict[Hashable, float] = defaultdict(float)

    def run(self, grammar: Hashable, work: Callable[[], object]) -> str | None:
        """Do the work, unless the grammar has used up its time in this step. Return an error once it has."""
        if self.limit is None:
            work()
            return None

        if self._spent[grammar] <= self.limit:
            start = time.thread_time()
            work()
            self._spent[grammar] += time.thread_time() - start
        if self._spent[grammar] <= self.limit:
            return None
        return (
            f"it takes over {self.limit:g} s of a step: run fewer completions of it at once, or match each run of "
            "characters with one terminal (in GBNF, with a rule that has no recursion)"
        )

    def end_step(self) -> None:
        self._spent.clear()
