"""What `plan` may offer: what builds as a scenario, and launches unless the user asked for it."""

from __future__ import annotations

from collections.abc import Callable, Set
from dataclasses import dataclass, field

from pipesim.errors import InputError
from pipesim.frameworks.framework import Framework
from pipesim.spec.document import Document, ScheduleEntry
from pipesim.spec.job import Job
from pipesim.spec.scenario import build_job


@dataclass
class Gate:
    """An obstacle is the planner's to avoid if it chose one of the keys, or, if lenient, all."""

    framework: Framework
    open_keys: set[str]
    is_lenient: bool = False
    last_error: InputError | None = field(default=None, init=False)
    given_error: InputError | None = field(default=None, init=False)  # in the user's own split

    def built(self, document: Document, entry: ScheduleEntry, key: str) -> Job | None:
        try:
            return build_job(document, entry, key)
        except InputError as error:
            self.last_error = error
            if str(error.key).endswith("layers_per_stage"):
                self.given_error = error
            return None

    def refused(
        self,
        job: Job,
        is_asked: Callable[[set[str]], bool] = lambda keys: True,
        given: Set[str] = frozenset(),
    ) -> set[str]:
        """The keys of the first obstacle that is asked about and that a choice can avoid."""
        for obstacle in self.framework.obstacles(job):
            keys = {obstacle.key, *obstacle.involves}
            chosen = keys & self.open_keys - given
            if is_asked(keys) and (chosen == keys if self.is_lenient else chosen):
                self.last_error = obstacle.error(job)
                return keys
        return set()
