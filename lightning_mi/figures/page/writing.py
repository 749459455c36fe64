"""Writing the page, with its script, its data and plotly.js inside it."""

import json
import os
from collections.abc import Iterable
from importlib.resources import files as resources
from string import Template

from plotly.offline import get_plotlyjs

from lightning_mi import files
from lightning_mi.figures.page.content import page_content
from lightning_mi.figures.runs import Run, load_runs

_SIGNATURE = b'<meta name="generator" content="lightning-mi">'


def report(runs: Run | Iterable[Run], path: files.Folder | None = None) -> str:
    """Write one self-contained page about one run or several, and return its path.

    Args:
        runs: Histories, log folders or folders of runs. Those that can be averaged also give a mean.
        path: The page. By default `report.html` in the one folder that was given, or else in the working
            folder. An earlier report is replaced, and any other file is refused.
    """
    target = _default_path(runs) if path is None else os.fspath(path)
    folder, name = os.path.dirname(target) or ".", os.path.basename(target)
    _check_target(target)
    # No "<" is left in the data, so no name can end its script element.
    data = json.dumps(page_content(load_runs(runs, every_callback=True)), separators=(",", ":"), allow_nan=False)
    template, look, script = (
        resources(__package__).joinpath(part).read_text("utf-8") for part in ("page.html", "page.css", "page.js")
    )
    page = Template(template).substitute(
        style=look, script=script, plotly=get_plotlyjs(), data=data.replace("<", "\\u003c")
    )
    files.write(folder, name, page.encode())
    return target


def _default_path(runs: Run | Iterable[Run]) -> str:
    if isinstance(runs, str | os.PathLike):
        system, inner = files.locate(runs)
        if system.isdir(inner):
            return os.path.join(runs, "report.html")
    return "report.html"


def _check_target(target: str) -> None:
    system, inner = files.locate(target)
    if system.isdir(inner) or target.endswith("/"):
        raise IsADirectoryError(f"{target} is a folder. Name the page, such as {os.path.join(target, 'report.html')}.")
    if system.isfile(inner) and system.size(inner) and _SIGNATURE not in system.cat_file(inner, 0, 1000):
        raise FileExistsError(f"{target} exists and is not a report. Give another path, or remove it.")
