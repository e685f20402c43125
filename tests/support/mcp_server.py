"""A real MCP server. As a script it speaks over stdio, and `over_http` puts it behind a proxy that a test can break."""

import json
import socket
import threading
from contextlib import contextmanager

from mcp import MCPError, types
from mcp.server import MCPServer


def build():
    server = MCPServer("library", log_level="CRITICAL")

    @server.tool()
    def echo(text: str) -> str:
        return text

    @server.tool()
    def refuse(code: int) -> str:
        raise MCPError(code, "no such book")

    @server.tool(structured_output=False)
    def fetch():
        page = types.TextResourceContents(uri="file:///a.txt", text="First page.")
        scan = types.BlobResourceContents(uri="file:///a.png", mime_type="image/png", blob="AAAA")
        return [
            types.TextContent(type="text", text="Found:"),
            types.EmbeddedResource(type="resource", resource=page),
            types.EmbeddedResource(type="resource", resource=scan),
            types.ResourceLink(type="resource_link", name="sequel", uri="file:///b.txt"),
            types.ImageContent(type="image", data="AAAA", mime_type="image/png"),
        ]

    return server


@contextmanager
def over_http():
    """Gives the URL, and a list to put faults in. Each is a status, a content type and a body, for one tool call."""
    import uvicorn

    inner, faults = build().streamable_http_app(), []

    async def app(scope, receive, send):
        if scope.get("method") != "POST":
            return await inner(scope, receive, send)
        unread = [await receive()]
        while unread[-1].get("more_body"):
            unread.append(await receive())
        if faults and json.loads(b"".join(part["body"] for part in unread)).get("method") == "tools/call":
            status, kind, body = faults.pop(0)
            headers = [(b"content-type", kind.encode())]
            if body is None:  # The connection ends before the body that was promised.
                return await send({"type": "http.response.start", "status": status, "headers": headers})
            await send({"type": "http.response.start", "status": status, "headers": headers})
            return await send({"type": "http.response.body", "body": body.encode()})

        async def replay():
            return unread.pop(0) if unread else await receive()

        return await inner(scope, replay, send)

    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", faults
        finally:
            server.should_exit = True
            thread.join(10)


if __name__ == "__main__":
    build().run()
