"""`rl report --serve`: the page on loopback, which follows the runs and reads their episodes on demand."""

import asyncio
import functools
import signal
import threading
from collections.abc import Awaitable, Callable
from pathlib import Path

import xxhash
from aiohttp import web

from rl.core.errors import UserError
from rl.core.transfers import Stamp
from rl.runs.folder import SPLITS, RunFolder
from rl.runs.report import timeline
from rl.runs.report.blobs import compress
from rl.runs.report.contents import Contents
from rl.runs.report.document import document
from rl.runs.report.evaluations import held_out_tasks
from rl.runs.report.index import index_of

_HOST = "127.0.0.1"
_LOOPBACK_NAMES = (_HOST, "localhost", "::1")
_CACHED_STEPS = 10_000  # An index takes some 50 bytes an episode.
_SHUTDOWN_S = 1.0

Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]


class Site:
    """`open_folders` is called again for each look at the summary, since a bucket's listing grows old."""

    def __init__(self, open_folders: Callable[[], list[RunFolder]], warn: Callable[[str], None]) -> None:
        self._open_folders = open_folders
        self._contents = Contents(open_folders(), warn)
        self._page = document()
        self._summary: tuple[str, bytes] = "", b""
        self._summary_lock = threading.Lock()

    def application(self) -> web.Application:
        application = web.Application(middlewares=[_guard])
        application.add_routes(
            [
                web.get("/", self._get_page),
                web.get("/summary", self._get_summary),
                web.get("/timeline", _in_thread(self._timeline)),
                web.get("/evaluations", _in_thread(self._evaluations)),
                web.get("/index", _in_thread(self._index)),
                web.get("/search", _in_thread(self._search)),
                web.get("/group", _in_thread(self._group)),
            ]
        )
        return application

    async def _get_page(self, request: web.Request) -> web.Response:
        return web.Response(text=self._page, content_type="text/html")

    async def _get_summary(self, request: web.Request) -> web.Response:
        """The page names the version that it has, and gets null while that is the latest."""
        version, body = await asyncio.to_thread(self._latest_summary)
        return _json(compress(None) if request.query.get("unless") == version else body)

    def _latest_summary(self) -> tuple[str, bytes]:
        with self._summary_lock:
            self._contents.follow(self._open_folders())
            version = xxhash.xxh3_64_hexdigest(self._contents.stamp().encode())
            if version != self._summary[0]:
                self._summary = version, compress(self._contents.summary() | {"version": version})
            return self._summary

    def _timeline(self, query: "_Query") -> bytes:
        number = query.number("window")
        return compress(timeline.windows(self._contents.run(query.text("run")), {number}).get(number))

    def _evaluations(self, query: "_Query") -> bytes:
        return compress(held_out_tasks(self._contents.run(query.text("run"))))

    def _index(self, query: "_Query") -> bytes:
        path = self._contents.episodes(query.text("run")).path(*query.step())
        return _compressed_index(path, Stamp.of(path))

    def _search(self, query: "_Query") -> bytes:
        return compress(self._contents.episodes(query.text("run")).search(*query.step(), query.text("text")))

    def _group(self, query: "_Query") -> bytes:
        episodes = self._contents.episodes(query.text("run"))
        return compress(episodes.group(*query.step(), query.number("line")))


class _Query:
    """A request's parameters. None of them becomes part of a path as it stands."""

    def __init__(self, request: web.Request) -> None:
        self._values = request.query

    def text(self, name: str) -> str:
        if name not in self._values:
            raise UserError(f"The address lacks {name}.\nOpen the report's first page again.")
        return self._values[name]

    def number(self, name: str) -> int:
        text = self.text(name)
        if not (text.isdecimal() and len(text) < 16):
            raise UserError(f"{name} is {text!r} in the address.\nIt must be a whole number.")
        return int(text)

    def step(self) -> tuple[str, int]:
        if self.text("split") not in SPLITS:
            raise UserError(f"split is {self.text('split')!r} in the address.\nUse train or eval.")
        return self.text("split"), self.number("step")


@functools.lru_cache(_CACHED_STEPS)
def _compressed_index(path: Path, stamp: Stamp | None) -> bytes:
    return compress(index_of(path))


def _in_thread(answer: Callable[[_Query], bytes]) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        return _json(await asyncio.to_thread(answer, _Query(request)))

    return handle


def _json(compressed: bytes) -> web.Response:
    headers = {"Content-Encoding": "deflate", "Cache-Control": "no-store"}
    return web.Response(body=compressed, content_type="application/json", headers=headers)


@web.middleware
async def _guard(request: web.Request, handler: Handler) -> web.StreamResponse:
    # Any site that the user visits can make its own name point to loopback, and would then be allowed to read this.
    if request.url.host not in _LOOPBACK_NAMES:
        raise web.HTTPForbidden(text=f"The report answers only as {_HOST} or localhost. From elsewhere, use ssh -L.")
    try:
        return await handler(request)
    except UserError as error:
        return web.Response(status=400, text=str(error))


async def serve(site: Site, port: int, say: Callable[[str], None]) -> None:
    """Until Ctrl-C or SIGTERM. Port 0 takes a free one."""
    if not 0 <= port < 1 << 16:
        raise UserError(f"--port is {port}.\nGive 1 to 65535, or 0 for any.")
    runner = web.AppRunner(site.application(), access_log=None, shutdown_timeout=_SHUTDOWN_S)
    await runner.setup()
    try:
        try:
            await web.TCPSite(runner, _HOST, port).start()
        except OSError as error:
            raise UserError(f"--port: {port} cannot be used: {error.strerror}.\nChoose another, or 0.") from error
        stopped = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stopped.set)
        say(f"The report is at http://{_HOST}:{runner.addresses[0][1]}/ until you press Ctrl-C.")
        await stopped.wait()
    finally:
        await runner.cleanup()
