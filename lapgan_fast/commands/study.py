"""`lapgan-fast study` and `study-report`"""

import signal
from contextlib import suppress
from pathlib import Path

from lapgan_fast import terminal
from lapgan_fast.data.arrays import Hints
from lapgan_fast.data.images import Size
from lapgan_fast.study import results, stimuli


def serve(
    sources: list[str],
    data: str | None,
    out: Path,
    port: int,
    trials: int,
    size: Size | None,
    hints: Hints,
    sample_hints: Hints,
) -> None:
    import waitress

    from lapgan_fast.study.server import application

    store = stimuli.prepare(out, sources, data, hints, sample_hints, size)
    if trials > (most := store.most_trials()):
        terminal.note(f"Each participant gets {most:,} trials, not {trials:,}, so that no image is shown twice")
    server = waitress.create_server(application(store, trials), host="127.0.0.1", port=port, threads=8)
    # waitress ends its loop at a KeyboardInterrupt. Under nohup, the study goes on after a hang-up.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        address = f"http://127.0.0.1:{server.effective_port}/"
        terminal.result(f"Open {address} in a browser. Ctrl-C stops and writes the report.")
        server.run()
    report(out)


def report(folder: Path) -> None:
    count = results.write(folder)
    terminal.result(
        f"Wrote {folder / 'report.html'} and answers.csv, from {count} answers" if count else "There are no answers yet"
    )
