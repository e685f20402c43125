"""Ray's job server: submitting a command, and following it."""

import asyncio
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import httpx

from rl.core.errors import RunError, UserError, describe

_ANSWER_S = 30
_ENDS_WITHIN_S = 60


class JobServer:
    """A client of the dashboard's job API, whose failures are explained."""

    def __init__(self, address: str) -> None:
        self.address = address = address.rstrip("/") if "://" in address else f"http://{address}"
        with self._refusing():
            httpx.get(f"{address}/api/version", timeout=_ANSWER_S)  # Ray's client would wait for ever.
            os.environ["RAY_API_SERVER_ADDRESS"] = address  # Otherwise RAY_ADDRESS would win over the argument.
            os.environ["RAY_RUNTIME_ENV_IGNORE_GITIGNORE"] = "1"
            from ray.job_submission import JobSubmissionClient

            for module in ("dashboard.modules.dashboard_sdk", "dashboard.modules.job.sdk", "_private.runtime_env"):
                logging.getLogger(f"ray.{module}").setLevel(logging.WARNING)
            self._client = JobSubmissionClient(address)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Ray's client raises whatever its HTTP library does.
            raise UserError(
                f"Ray's job server at {self.address} cannot be used: {str(error).strip().splitlines()[-1]}\n"
                "Give the dashboard's address, such as http://HEAD:8265, and set RAY_AUTH_MODE=token and "
                "RAY_AUTH_TOKEN as on the cluster."
            ) from error

    def submit(self, name: str, command: str, runtime_env: dict[str, Any]) -> None:
        with self._refusing():
            self._client.submit_job(entrypoint=command, submission_id=name, runtime_env=runtime_env)

    def follow(self, name: str) -> int:
        """Prints the job's output for as long as it runs, and returns its exit status."""

        async def show() -> None:
            async for text in self._client.tail_job_logs(name):
                print(text, end="", flush=True)

        try:
            asyncio.run(show())
            deadline = time.monotonic() + _ENDS_WITHIN_S
            while not (job := self._client.get_job_info(name)).status.is_terminal():
                if time.monotonic() > deadline:
                    raise TimeoutError("its output ended")
                time.sleep(0.5)
        except Exception as error:
            raise RunError(
                f"The job {name} can no longer be followed: {describe(error)}\n"
                f"It may still be running. {self.help(name)}"
            ) from error
        if job.status == "STOPPED":
            raise RunError(f"The job {name} was stopped. The same command resumes it.")
        if job.status == "FAILED" and job.driver_exit_code not in (1, 2):
            raise RunError(f"The job {name} failed: {job.message}")
        return job.driver_exit_code or 0

    def help(self, name: str) -> str:
        at = f"--address {self.address} {name}"
        return f"To follow or stop it:\n  ray job logs --follow {at}\n  ray job stop {at}"
