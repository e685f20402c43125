"""`rl submit`: gathering a recipe's files, checking them as they will arrive, and running them as a Ray job."""

import contextlib
import os
import re
import secrets
import shlex
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from rl.config.layers import shipped_recipes
from rl.config.load import read_job, read_layers
from rl.core.buckets import Url, is_url
from rl.core.errors import RunError, UserError
from rl.core.secrets import scrub
from rl.orchestrator.runtime.ray.jobs import JobServer
from rl.runs.monitoring.display import Display
from rl.workflows.bundle import Bundle, bundle

_STOP_WAIT_S = 600  # Ray's own 3 s leave a run no time to save.
_S3_VARIABLES = (
    *("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"),
    *("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION"),
)


def submit(name: str, overrides: Sequence[str], address: str, check: bool, follow: bool, display: Display) -> int:
    layers = read_layers(name, overrides)
    job = read_job(layers.interpolated())
    files = bundle(layers, job, set(shipped_recipes().values()))
    if (path := layers.files[0]) not in shipped_recipes().values():
        name = os.path.relpath(path) if path.is_relative_to(Path.cwd()) else str(path)
    command = shlex.join(["python", "-m", "rl", "train", name, *overrides])
    if scrub(command) != command:
        raise UserError(
            "An override holds a key, and Ray shows a job's command to everyone.\n"
            "Put the key in a variable, list that in job.secrets, and write '${oc.env:NAME}' instead."
        )
    run_dir = layers.interpolated()["run_dir"]
    if is_url(run_dir):
        _describe_bucket(Url.parse(run_dir), job.secrets, display)
    server = JobServer(address)
    _describe(files, set(re.findall(r"oc\.env:(\w+)", str(layers.values))) - set(job.secrets), display)
    with tempfile.TemporaryDirectory(prefix="rl-job-") as folder:
        files.copy_to(Path(folder))
        if check:
            _check(Path(folder), name, overrides, display)
        variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(_STOP_WAIT_S)} | {key: os.environ[key] for key in job.secrets}
        runtime_env = {"env_vars": variables, "working_dir": folder if files.files else None, "pip": files.pip}
        job_id = re.sub(r"[^\w-]", "-", f"{Path(name).stem}-{secrets.token_hex(3)}", flags=re.ASCII)
        server.submit(job_id, command, {key: value for key, value in runtime_env.items() if value})
    display.say(f"Submitted {job_id}. {server.help(job_id)}")
    try:
        return server.follow(job_id) if follow else 0
    except KeyboardInterrupt as error:
        raise RunError(f"The job goes on. {server.help(job_id)}") from error


def _describe(files: Bundle, variables: set[str], display: Display) -> None:
    named = f"{', '.join(sorted(files.named))}, and " if files.named else ""
    display.say(f"Shipping {named}any Python files: {len(files.files):,} in all, {files.size / 1e6:,.1f} MB")
    if files.elsewhere:
        display.say(f"Not shipped, so the nodes must have: {', '.join(sorted(files.elsewhere))}")
    if variables:
        display.say(f"Not in job.secrets, so the nodes must set: {', '.join(sorted(variables))}")


def _describe_bucket(url: Url, shipped: Sequence[str], display: Display) -> None:
    """The bucket is not tried from here, since only the cluster may be able to reach it."""
    left_behind = [name for name in _S3_VARIABLES if os.environ.get(name) and name not in shipped]
    if url.scheme == "s3" and left_behind:
        display.say(f"Not in job.secrets, so the nodes must reach {url} by themselves: {', '.join(left_behind)}")


def _check(folder: Path, name: str, overrides: Sequence[str], display: Display) -> None:
    """Inside the copy, so that a file which was left behind is missed now. Resources are the job's to check."""
    from rl.workflows.checking import prepare_all
    from rl.workflows.loading import load_training
    from rl.workflows.stage import show_data

    sys.dont_write_bytecode = True
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path.cwd()]
    with contextlib.chdir(folder):
        try:
            for prepared in prepare_all(load_training(name, overrides)):
                show_data(prepared, display)
        except UserError as error:
            text = str(error).replace(f"{folder}/", "")
            raise UserError(
                f"{text}\nNothing was submitted. If a plugin opens a file by itself, list that in job.files. "
                "If only the cluster has what is missing, add --no-check."
            ) from error
