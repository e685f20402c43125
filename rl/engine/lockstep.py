"""Sampling that timing cannot change."""

import itertools
from collections.abc import Iterable
from typing import Any

from rl.engine.protocol import Backend, Request, Token


class Lockstep:
    """Runs one cohort at a time on a cold cache, because rounding depends on a request's company in the batch."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._waiting: dict[object, dict[str, Request]] = {}
        self._cohort_of: dict[str, object] = {}
        self._active: set[str] = set()
        self._salts = itertools.count()

    def add(self, request: Request, salt: str) -> None:
        cohort = self._cohort_of[request.id] = request.id if request.cohort is None else request.cohort
        self._waiting.setdefault(cohort, {})[request.id] = request

    def step(self) -> list[Token]:
        if self._waiting and not self._active:
            salt = f"cohort-{next(self._salts)}"
            for request in self._waiting.pop(next(iter(self._waiting))).values():
                self._active.add(request.id)
                self._backend.add(request, salt)
        return self._backend.step()

    def remove(self, requests: Iterable[str]) -> None:
        gone = list(requests)
        self._backend.remove([name for name in gone if name in self._active])
        self._active.difference_update(gone)
        for name in gone:
            members = self._waiting.get(cohort := self._cohort_of.pop(name), {})
            if members.pop(name, None) and not members:
                del self._waiting[cohort]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)
