"""How a caller follows a reply while it is sampled."""

import asyncio
from dataclasses import dataclass

from rl.models.drafts import Draft


@dataclass
class Listener:
    """It holds only the latest state, so a slow reader neither delays sampling nor fills a queue."""

    changed: asyncio.Event | None = None
    """Set as tokens arrive. Without it, the engine reports them only now and then."""
    draft: Draft | None = None

    def hear(self, ids: list[int]) -> None:
        """`ids` are all the reply's so far."""
        assert self.draft is not None
        self.draft.ids = ids
        if self.changed:
            self.changed.set()
