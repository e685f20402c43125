"""The driver's log."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rl.core.secrets import ScrubbedFile

_LIBRARIES = ("ray", "transformers", "huggingface_hub", "DeepSpeed")


@contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Sends the libraries' messages to the run's logs instead of the screen, and then puts the caller's set-up back."""
    with ExitStack() as cleanup:
        handler = logging.StreamHandler(cleanup.enter_context(ScrubbedFile(path)))
        handler.setFormatter(logging.Formatter("%(asctime)s %(name)s %(message)s"))

        def change(logger: logging.Logger, **settings: object) -> None:
            for name, value in settings.items():
                cleanup.callback(setattr, logger, name, getattr(logger, name))
                setattr(logger, name, value)

        change(logging.getLogger(), handlers=[handler])
        for name in _LIBRARIES:
            change(logging.getLogger(name), handlers=[], propagate=True)
        ours = logging.getLogger("rl")
        cleanup.callback(ours.setLevel, ours.level)
        ours.setLevel(logging.INFO)
        logging.captureWarnings(True)
        cleanup.callback(logging.captureWarnings, False)
        yield
