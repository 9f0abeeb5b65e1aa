"""The page of `hatchrun evaluate`, and its summary for the terminal."""

from typing import Any

from hatchrun.report import details, formats, opening
from hatchrun.report.details import percent, percent_interval
from hatchrun.report.html import Picture, filled
from hatchrun.report.table import INTERVAL, Row, Table
from hatchrun.runfolder.findings import Findings
from hatchrun.utils.text import counted

type Evaluation = dict[str, Any]  # the contents of evaluation.json

_CLEAR = 0.01  # the p-value up to which a change is named
_NAMED, _LISTED, _FEW = 3, 8, 20
_SCORES = {"acc": "accuracy", "mae": "mean absolute error", "nll": "NLL"}


def summary(found: Evaluation, findings: Findings | None) -> str:
    sections, tables = _sections(found, findings), _tables(found)
    text = [formats.sentences_to_terminal(sentences) for _, sentences in sections]
    text += [formats.to_terminal(tables[x]) for x in ("promises", "against") if x in tables]
    return "\n\n".join(text)


def render(found: Evaluation, findings: Findings | None, images: dict[str, Any]) -> bytes:
    tables, pictures = _tables(found), []
    if findings:
        tables |= details.tables(findings, [], images)
        tables.pop("acceptance", None)  # the promises say the same, and whether they held
    if findings and findings.scatter:
        from hatchrun.report.figures import canvas, predicted  # matplotlib is slow to import

        with canvas.styled():
            drawn = predicted.draw(findings)
            pictures = [Picture(name, canvas.as_svg(x), caption) for name, x, caption in drawn]
    sections = _sections(found, findings)
    page = filled("evaluation", sections=sections, tables=tables, pictures=pictures)
    return page.encode(errors="replace")


def _sections(found: Evaluation, findings: Findings | None) -> list[tuple[bool, list[str]]]:
    """Each is whether it is a warning, and a verdict followed by its details."""
    sections = [(bool(found["drift"]), _drift(found))]
    if findings:
        broken = [f"{x['max_error']:g}" for x in found["promises"] if x["held"] is False]
        first, *rest = opening.sentences(findings, "labelled image", found["calibrated"])
        sections.append((bool(broken), [first, *_promise(found, broken), *rest]))
    sections[-1][1].extend(found["notes"])
    if "against" in found:
        sections.append((False, _against(found["against"])))
    return sections


def _drift(found: Evaluation) -> list[str]:
    new = counted(found["images"] - found["seen"], "new image")
    if found["drift"] is None:
        sentences = [f"These {new} cannot be tested for drift, since too little was held out."]
    elif found["drift"]:
        clear = [x for x in found["changes"] if x["p_value"] < _CLEAR]
        plain = [x for x in clear if not x["name"].startswith("feature")][:_NAMED]
        named = ", ".join(f"{x['name']} is {'up' if x['size'] > 0 else 'down'}" for x in plain)
        sentences = [
            f"The {new} have drifted: they differ from the held-out ones (p {_p(found)}).",
            f"Most clearly, {named}."
            if named
            else "The change is in the features that the ensemble reads.",
            "The ensemble's promises may not hold for them. "
            + "Label some, and evaluate those. " * ("labelled" not in found)
            + "If it has become worse, run calibrate on them, or add them to the training images.",
        ]
    else:
        sentences = [f"No drift is found in {new} (p {_p(found)})."]
        sentences += ["So few can show only a gross change."] * (found["groups"] < _FEW)
    if found["shares_changed"]:
        what = "mean value" if found["kind"] == "regression" else "shares of the labels"
        but = "" if found["drift"] else ", although the pictures have not"
        sentences.append(f"The {what} changed{but}. That too can move the error rate.")
    if found["seen"]:
        sentences.append(f"Left out {counted(found['seen'])} that it was trained or calibrated on.")
    if "unfamiliar" in found and "labelled" not in found:
        sentences.append(f"{percent(found['unfamiliar'])} are unfamiliar; about 5% is normal.")
    if "accepted" in found and "labelled" not in found:
        sentences.append(
            f"--max-error {found['max_error']:g} accepts {percent(found['accepted'])}."
        )
    if "labelled" not in found:
        sentences.append("For scores, put the images in class folders, or give --labels.")
    return sentences


def _p(found: Evaluation) -> str:
    return "< 0.0001" if found["drift_p_value"] < 1e-4 else f"= {found['drift_p_value']:.2g}"


def _promise(found: Evaluation, broken: list[str]) -> list[str]:
    if broken:
        return [
            f"The promised error rate did not hold at --max-error {', '.join(broken)}. Run "
            "calibrate on these images, or train on them."
        ]
    tested = [x for x in found["promises"] if x["accepted"]]
    if above := [f"{x['max_error']:g}" for x in tested if _is_above(x)]:
        return [
            f"At --max-error {', '.join(above)}, the error rate is above the promised one, but by "
            "no more than chance explains. More labelled images would tell."
        ]
    return ["The promised error rate held."] if tested else []


def _is_above(promise: dict[str, Any]) -> bool:
    return bool(promise["wrong"] > promise["max_error"] * promise["accepted"])


def _against(other: dict[str, Any]) -> list[str]:
    if not other["images"]:
        return ["The other ensemble has seen all these images, so the two cannot be compared."]
    if "nll" in other:
        words = {"tie": "tied", "better": "better", "worse": "worse"}
        verdicts = (
            f"{words[other[k]['verdict']]} in {x}" for k, x in _SCORES.items() if k in other
        )
        images = counted(other["labelled"])
        sentences = [f"Against the other ensemble, on {images}, it is {' and '.join(verdicts)}."]
    else:
        sentences = ["Without labels, neither ensemble can be called better."]
    if "agreement" in other:
        sentences.append(f"The two give the same answer for {percent(other['agreement'])}.")
    if other["seen"]:
        sentences.append(f"This leaves out {counted(other['seen'])} that the other one has seen.")
    return sentences


def _tables(found: Evaluation) -> dict[str, Table]:
    promises = [_promise_row(each, found["labelled"]) for each in found.get("promises", [])]
    other = found.get("against", {})
    scores = [_score_row(title, other[key]) for key, title in _SCORES.items() if key in other]
    changes = [
        Row(x["name"], [f"{x['size']:+.2f}", f"{x['p_value']:.2g}"])
        for x in found.get("changes", [])[:_LISTED]
        if x["p_value"] < 1
    ]
    is_value = found.get("kind") == "regression"
    shares = [
        Row(x["label"], [f"{x[k]:.4g}" if is_value else percent(x[k]) for k in ("held_out", "new")])
        for x in found.get("shares", [])
    ]
    contents = {
        "promises": (
            "The promised error rate",
            ["Accepted", "Wrong among those", INTERVAL, "Promise"],
            promises,
            "--max-error",
        ),
        "against": (
            "Against the other ensemble",
            ["This", "Other", "Difference", INTERVAL, "Verdict"],
            scores,
            "Score",
        ),
        "changes": ("The largest changes", ["Change", "p-value"], changes, "Measure"),
        "shares": ("Mean value" if is_value else "Shares", ["Held out", "New"], shares, "Label"),
    }
    return {
        name: Table(title, headings, {"": rows}, subject=subject)
        for name, (title, headings, rows, subject) in contents.items()
        if rows
    }


def _promise_row(promise: dict[str, Any], images: int) -> Row:
    accepted, wrong = promise["accepted"], promise["wrong"]
    verdict = "broken" if promise["held"] is False else "unclear" if _is_above(promise) else "held"
    cells = ["0%", "–", "–", "–"]
    if accepted:
        errors = f"{percent(wrong / accepted)} ({wrong:,} of {accepted:,})"
        cells = [percent(accepted / images), errors, percent_interval(promise["interval"]), verdict]
    return Row(f"{promise['max_error']:g}", cells)


def _score_row(title: str, score: dict[str, Any]) -> Row:
    ends = " to ".join(f"{end:+.3g}" for end in score["interval"] or []) or "–"
    values = [f"{score['ours']:.4g}", f"{score['theirs']:.4g}", f"{score['difference']:+.3g}"]
    return Row(title[0].upper() + title[1:], [*values, ends, score["verdict"]])
