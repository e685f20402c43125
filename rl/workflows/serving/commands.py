"""`rl serve` and `rl rollback`."""

import functools
import socket
import time
from pathlib import Path

import httpx

from rl.config.recipe import Recipe
from rl.core.errors import RunError, UserError
from rl.runs.folder import RunFolder
from rl.runs.monitoring.display import Display
from rl.runs.storage.lineage import Lineage, withdrawal
from rl.workflows.serving.access import given_keys, stored_keys, variable

_ROLLBACK_S = 3600


def serve(recipe: Recipe, host: str, port: int, display: Display) -> None:
    # Not at the top, since `rl rollback` needs no torch.
    from rl.workflows import stage
    from rl.workflows.serving import service

    run = RunFolder(Path(recipe.run_dir))
    run.require_command("serve")
    given_keys()
    Lineage.read(run)
    display.say(f"Run folder: {run.path}")
    with _listen(host, port) as listener, display.live(not recipe.is_local), stage.one_cluster(display) as cluster_for:
        if listener.getsockname()[0] not in ("127.0.0.1", "::1"):
            display.warn(f"Other machines can reach {host}, and nothing is encrypted. Put a proxy with TLS in front.")
        display.phase("Checking the recipe, the data and the graders")
        try:
            launch = functools.partial(service.launch, listener)
            prepared = stage.prepare_stage(recipe)
            if stage.take_from_other_runs(recipe, prepared, run, display):
                prepared = stage.prepare_stage(recipe)
            stage.run_stage(prepared, display, cluster_for, launch, command="serve")
        except stage.Interrupted:
            display.say("Stopped. The same command serves again, and goes on learning.")


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError) as error:
        raise UserError(f"{host}:{port} cannot be used: {error}.\nChoose another with --port or --host.") from error


def roll_back(run: RunFolder, to: int | None) -> str:
    if run.info().get("command") != "serve" or not (before := Lineage.read(run)).versions:
        raise UserError(f"{run.path} has served nothing.\nName the folder that `rl serve` printed.")
    if run.is_locked():
        return withdrawal(before.step, _ask_server(run, to))
    with run.locked():
        (after := Lineage.read(run).rolled_back(run, to)).write(run)
        event = {"kind": "withdrawn", "text": withdrawal(before.step, after.step), "served": after.step}
        run.mend("events")
        run.append("events", [{"time": round(time.time(), 3), "step": len(run.rows("metrics")), **event}])
    return f"The server is not running. When it starts, it will serve step {after.step} instead of {before.step}."


def _ask_server(run: RunFolder, to: int | None) -> int:
    if not (keys := given_keys().get("admin") or stored_keys(run).get("admin")):
        raise UserError(f"The server is running, and needs its admin key.\nSet {variable('admin')}.")
    url, headers = f"{run.info().get('serve_url')}/admin/rollback", {"Authorization": f"Bearer {keys[0]}"}
    try:
        response = httpx.post(url, json={"to": to}, headers=headers, timeout=_ROLLBACK_S, trust_env=False)
        answer = response.json()
    except (httpx.HTTPError, ValueError) as error:
        raise RunError(
            f"{url} gave no answer: {error}\nRun this on the server's machine, or stop the server first."
        ) from error
    if not response.is_success:
        raise (UserError if response.status_code < 500 else RunError)(answer["error"]["message"])
    return answer["step"]
