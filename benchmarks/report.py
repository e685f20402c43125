"""How long a report of 100,000 episodes takes to write, and to open in Chromium.

python -m benchmarks.report
"""

import tempfile
import time
from pathlib import Path

from benchmarks.measure import rounds, spread
from rl.runs.report.document import write_report
from tests.support.pages import chromium, made_run, opened


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch, chromium() as browser:
        run, path = made_run(Path(scratch) / "run", steps=500, groups=25, words=200), Path(scratch) / "report.html"
        began, times = time.monotonic(), []
        write_report([run], path, 100, print)
        print(f"report: {path.stat().st_size / 1e6:.0f} MB, written in {time.monotonic() - began:.0f} s")
        for _ in rounds():
            began = time.monotonic()
            with opened(browser, path) as page:
                times.append(time.monotonic() - began)
                shown = page.text_content("#count")
        print(f"  opens in {spread(times)} s, showing {shown}")


if __name__ == "__main__":
    main()
