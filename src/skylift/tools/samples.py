"""The report's section on what a run generated at its validations: answers, or pictures."""

import base64
from pathlib import Path
from typing import Any

from skylift import sample_list
from skylift.console import warn
from skylift.errors import first_line
from skylift.tools.html import spread, table, text
from skylift.tools.records import RunLogs

_STEPS_SHOWN, _SAMPLES_SHOWN = 6, 8
_MAX_PICTURE_BYTES = 1 << 22
_SIGNATURES = {b"\x89PNG": "image/png", b"GIF8": "image/gif"}


def section(run: RunLogs) -> str:
    """For each prompt, what it gave from the first validation to the last. Empty if the run has no samples."""
    folders = spread(
        [x for x in run.files_by_step("samples", "").items() if (x[1] / sample_list.NAME).is_file()], _STEPS_SHOWN
    )
    by_prompt: dict[tuple[int, str], list[tuple[int, Path, dict[str, Any]]]] = {}
    for step, folder in folders:
        for number, sample in enumerate(_read(folder)[:_SAMPLES_SHOWN]):
            by_prompt.setdefault((number, str(sample.get("prompt"))), []).append((step, folder, sample))
    return "".join(
        f"<details open><summary>{text(prompt)}</summary>{_over_steps(found)}</details>"
        for (_, prompt), found in by_prompt.items()
    )


def _read(folder: Path) -> list[dict[str, Any]]:
    try:
        return sample_list.read(folder)
    except (KeyError, TypeError, ValueError) as error:
        warn(f"{folder / sample_list.NAME} is damaged ({first_line(error)}), and is left out of the report.")
        return []


def _over_steps(found: list[tuple[int, Path, dict[str, Any]]]) -> str:
    last = found[-1][2]
    if "file" in last:
        return table([f"step {step:,}" for step, _, _ in found], [[_picture(folder, x) for _, folder, x in found]])
    rows = [[f"step&nbsp;{step:,}", text(sample.get("answer"))] for step, _, sample in found]
    return table([], rows + ([["reference", text(last["reference"])]] if last.get("reference") else []))


def _picture(folder: Path, sample: dict[str, Any]) -> str:
    """The picture goes into the page itself, so only a PNG or GIF that lies in the step's own folder is read."""
    name = str(sample.get("file"))
    file = folder / name
    if Path(name).name != name or "\0" in name or file.is_symlink() or not file.is_file():
        return f"{text(name)} is missing"
    if file.stat().st_size > _MAX_PICTURE_BYTES:
        return f"{text(name)} is too large to show"
    data = file.read_bytes()
    if not (kind := _SIGNATURES.get(data[:4])):
        return f"{text(name)} is no PNG or GIF"
    return f'<img alt="{text(sample.get("prompt"))}" src="data:{kind};base64,{base64.b64encode(data).decode()}">'
