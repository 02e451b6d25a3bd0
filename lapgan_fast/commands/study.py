"""`lapgan-fast study` and `study-report`: serve the test in which people tell real images from generated ones."""

import signal
from contextlib import suppress
from pathlib import Path

from lapgan_fast import terminal
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.images import PixelRange, Size
from lapgan_fast.study import results, stimuli

_HOST = "127.0.0.1"
# The requests that are served at once. Each is short, so a few threads keep a room of participants from waiting.
_SERVER_THREADS = 8


def serve(
    sources: list[str],
    *,
    data: str | None,
    out: Path,
    port: int,
    trials: int,
    size: Size | None,
    layout: str | None,
    pixel_range: PixelRange | None,
    sample_range: PixelRange | None,
) -> None:
    """Serve the study in the folder `out` until it is interrupted, and then write its report."""
    # These need the `study` extra, which `report` does not.
    import waitress

    from lapgan_fast.study.server import application

    data_hints = Hints(layout, pixel_range)
    sample_hints = Hints(layout, sample_range, range_argument="sample_range")
    store = stimuli.prepare(out, sources, data, data_hints, sample_hints, size)
    most_trials = store.most_trials()
    if trials > most_trials:
        terminal.note(f"Each participant gets {most_trials:,} trials, not {trials:,}, so that no image is shown twice")
    server = waitress.create_server(application(store, trials), host=_HOST, port=port, threads=_SERVER_THREADS)
    _treat_termination_as_ctrl_c()
    with suppress(KeyboardInterrupt):
        address = f"http://{_HOST}:{server.effective_port}/"
        terminal.result(f"Open {address} in a browser. Ctrl-C stops and writes the report.")
        server.run()
    report(out)


def report(folder: Path) -> None:
    """Write a study's report and its table of answers."""
    count = results.write(folder)
    if count:
        terminal.result(f"Wrote {folder / 'report.html'} and answers.csv, from {terminal.counted(count, 'answer')}")
    else:
        terminal.result("There are no answers yet")


def _treat_termination_as_ctrl_c() -> None:
    """Make `kill` and a closed terminal raise a KeyboardInterrupt, which ends waitress's loop cleanly."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:  # Under nohup, the study must go on after a hang-up.
            signal.signal(number, signal.default_int_handler)
