"""Runs the calls that are needed one at a time, while their programs compile side by side."""

import collections
import concurrent.futures
from collections.abc import Sequence
from typing import Any

from haiku_aux._fast.calls import Call, Operation, schedule, value_of
from haiku_aux._fast.draws import SharedDraws
from haiku_aux._fast.settings import Settings

_PARAMETERS_IN_A_BATCH = 8


class Runner:
    """Compiles in a pool of threads. All else stays in this one, since settings belong to it."""

    def __init__(self, pool: concurrent.futures.Executor) -> None:
        self.settings = Settings()
        self._pool = pool
        self._draws = SharedDraws()
        self._needed_soon: list[object] = []
        self._queue: collections.deque[tuple[Call, Sequence[Operation]]] = collections.deque()
        self._started: set[Operation] = set()
        self._compiling: dict[Operation, concurrent.futures.Future[object]] = {}

    def work_ahead_on(self, value: object) -> None:
        """Gives the other cores work while the model goes on. It never waits for them."""
        self._needed_soon.append(value)
        if len(self._needed_soon) < _PARAMETERS_IN_A_BATCH:
            return
        if all(future.done() for future in self._compiling.values()):
            with self.settings.restored():
                self._run_queue()
                self._enqueue(self._needed_soon)
            self._needed_soon = []

    def compute(self, values: Sequence[Any]) -> list[Any]:
        """The same values, with a real array for each lazy one."""
        with self.settings.restored():
            self._enqueue(values)
            self._run_queue()
        return list(map(value_of, values))

    def _enqueue(self, values: Sequence[object]) -> None:
        calls = schedule(values)
        steps = self._draws.steps_for(collections.Counter(call.operation for call in calls))
        for operations in steps.values():
            for operation in operations:
                self._start_compiling(operation)
        self._queue.extend((call, steps[call.operation]) for call in calls)

    def _start_compiling(self, operation: Operation) -> None:
        if operation.is_jitted and operation not in self._started:
            self._started.add(operation)
            lowered = operation.function.lower(*operation.inputs)  # type: ignore[attr-defined]
            self._compiling[operation] = self._pool.submit(lowered.compile)

    def _run_queue(self) -> None:
        while self._queue:
            call, operations = self._queue.popleft()
            arrays: Sequence[Any] = list(map(value_of, call.args))
            call.args = ()  # This frees the arrays that nothing else reads.
            for operation in operations:
                if operation in self._compiling:
                    self._compiling.pop(operation).result()
                arrays = operation.function(*arrays)
            call.results = arrays
