"""What the loggers' pictures and text cost the demo: `python -m benchmarks.pictures`."""

import statistics
import tempfile
import time
from typing import Any
from unittest import mock

from lightning_mi.demo import run_demo
from lightning_mi.tracker.reporting.dashboard import Dashboard


def main() -> None:
    """Print the processor time of a frame, and that of all frames as a share of the run's."""
    make_frame, seconds = Dashboard._make_frame, []

    def timed(*arguments: Any) -> None:
        start = time.process_time()
        make_frame(*arguments)
        seconds.append(time.process_time() - start)

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(Dashboard, "_make_frame", timed):
        start = time.process_time()
        events = sum(path.stat().st_size for path in run_demo(logdir=folder).glob("events.*"))
        whole = time.process_time() - start
    print(f"{len(seconds)} frames, of {statistics.median(seconds):.2f} s in the median")
    print(f"{sum(seconds):.1f} s of {whole:.1f} s, or {sum(seconds) / whole:.1%}; {events / 1e6:.1f} MB of events")


if __name__ == "__main__":
    main()
