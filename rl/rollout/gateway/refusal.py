"""An error that a client is told of."""


class Refusal(Exception):
    """Each API writes it in its own form."""

    def __init__(self, status: int, code: str, message: str, retry_s: int | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.retry_s = status, code, retry_s


def invalid(message: str) -> Refusal:
    return Refusal(400, "invalid_request", message)


def internal_error() -> Refusal:
    return Refusal(500, "internal_error", "The request failed. The server's log has the cause.")
