"""The page's one HTML document, with its style, its scripts and the chart library inside it."""

import base64
import hashlib
from importlib import metadata, resources
from pathlib import Path
from string import Template
from typing import Any

from rl.runs.report.blobs import Blobs, to_json

# They share one scope, and only the last does anything when it is loaded.
_SCRIPTS = (
    *("elements.js", "state.js", "source.js", "plot.js", "curves.js", "timeline.js", "overview.js"),
    *("tokens.js", "transcript.js", "search.js", "episodes.js", "tasks.js", "recipe.js", "main.js"),
)


def document(summary: dict[str, Any] | None = None, blobs: Blobs | None = None) -> str:
    """Without a summary, the page asks its server for everything."""
    script = "\n".join(['"use strict";', _uplot("uPlot.iife.js"), *map(_asset, _SCRIPTS)])
    return Template(_asset("page.html")).substitute(
        style=_uplot("uPlot.min.css") + _asset("style.css"),
        script=script,
        # The page's policy lets only this script run, and nothing be fetched from elsewhere, whatever a model wrote.
        digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        connect="'none'" if summary else "'self'",
        summary=to_json(summary).replace("<", "\\u003c"),
        blobs=blobs.html() if blobs else "",
    )


def _asset(name: str) -> str:
    return (resources.files("rl.runs.report") / "page" / name).read_text("utf-8")


def _uplot(name: str) -> str:
    """By path, because importing the package that carries uPlot would import IPython."""
    path = metadata.distribution("uplot-python").locate_file(f"uplot/static/{name}")
    return Path(str(path)).read_text("utf-8")
