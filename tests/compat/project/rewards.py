import os
import time

import rl


@rl.grader(timeout_s=600)
def digits(episode: rl.Episode) -> float:
    """The share of digits. It stalls at the version in STALL_AT, so that a run can be killed at a known step."""
    stall_at = os.environ.get("STALL_AT")
    if stall_at and int(stall_at) in episode.calls[0].versions:
        time.sleep(600)
    return sum(map(str.isdigit, episode.completion)) / max(1, len(episode.completion))
