"""`lapgan-fast evaluate`"""

import json
from pathlib import Path
from typing import Any

from lapgan_fast import files, outputs
from lapgan_fast.evaluation import comparison, lineup, report
from lapgan_fast.evaluation.explanation import explain


def evaluate(sources: list[str], data: str | None, as_json: bool, html: Path | None, **options: Any) -> None:
    """The options are those of `lf.evaluate`."""
    if html is not None:
        folders = [folder for folder in map(lineup.run_folder, sources) if folder]
        outputs.check(html, [data, options["encoder"], *sources], folders)
        html.parent.mkdir(parents=True, exist_ok=True)
    found = comparison.evaluate(sources, data, all_ranks=True, **options)
    if found is None:  # Under torchrun, only the first rank reports.
        return
    parts = explain(found)
    if as_json:
        print(json.dumps(found.scores, indent=1))
    else:
        report.print_parts(parts)
    if html is not None:
        files.write_text(html, report.page("Evaluation", parts))
