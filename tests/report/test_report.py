import base64
import os
import re
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from synthetic_results import make_result, network, write_runs

from hatchrun import report
from hatchrun.report import setups
from hatchrun.report.differences import against_best
from hatchrun.report.figures import canvas, charts, pictures
from hatchrun.report.summary import answer

NAMES = ["<b>&_%", "$x^$", "=1+1", "é, 猫"]
TASK = "<b>&_% $x^$/é"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A report with every kind of figure, from nothing but the small files of its runs."""
    directory = tmp_path_factory.mktemp("sweep")
    common = {"extras": True, "task": TASK, "classes": NAMES, "changed": ["task.path"]}
    common["settings"] = {"task.path": str(directory / "photos")}
    folders = write_runs(
        directory,
        make_result("vanilla", 1, **common, tuning=None, conformal=None),
        make_result("my_method", 2, **common, shortened=True, features=[np.eye(8)] * 2),
        *(make_result("hatch_b", 3, seed, **common) for seed in (0, 1)),
    )
    for folder in folders:
        (folder / "predictions.npz").unlink()
    terminal = report.build(directory)
    return directory, terminal, (directory / "report.html").read_text(encoding="utf-8")


def figure_texts(page):
    found = re.findall(r'src="data:image/svg\+xml;base64,([^"]+)"', page)
    return [" ".join(ElementTree.fromstring(base64.b64decode(svg)).itertext()) for svg in found]


def test_every_file_is_written(built):
    directory, _, page = built
    tables = {f"table{i}.{kind}" for i in range(1, 5) for kind in ("csv", "tex")}
    others = {"frontier.csv", "shift.csv", "ood.csv", "report.html"}
    assert {path.name for path in directory.iterdir() if path.is_file()} == tables | others
    pdfs = list((directory / "figures").iterdir())
    assert {path.stem.split("-")[-1] for path in pdfs} == {
        *("nll_against_cost", "cost", "ensemble_size", "convergence", "jsd", "reliability"),
        *("risk_coverage", "shift_generated", "ood_mnist", "uncertain", "tsne", "confusion"),
    }
    assert len(figure_texts(page)) == len(pdfs)
    for pdf in (path.read_bytes() for path in pdfs):
        assert pdf.startswith(b"%PDF") and b"/Type3" not in pdf


def test_the_page_stands_alone_and_opens_with_the_answer(built):
    directory, _, page = built
    assert all(link.startswith(("data:", "#")) for link in re.findall('(?:src|href)="(.*?)"', page))
    assert str(directory) not in page + "".join(figure_texts(page))
    assert "task.path=photos" in page
    assert page.index("has the lowest held-out NLL") < page.index("<table") < page.index("<figure")


def test_names_stay_text_in_the_page_and_figures(built):
    directory, _, page = built
    assert "<b>" not in page and "&lt;b&gt;&amp;_% $x^$/é" in page
    drawn = "".join(figure_texts(page))
    assert all(name in drawn for name in NAMES)
    assert set(pd.read_csv(directory / "table1.csv")["task"]) == {TASK}


def test_shortened_runs_and_generated_shift_are_marked(built):
    directory, terminal, page = built
    for text in [terminal, page, *(path.read_text("utf-8") for path in directory.glob("*.tex"))]:
        assert "2 (shortened)" in text
    assert "not the published benchmark" in page
    assert "not the published benchmark" in "".join(figure_texts(page))


def test_the_terminal_fits_and_only_the_given_runs_are_reported(tmp_path, no_figures):
    long = {f"train.a_setting_with_a_long_name_{i}": 0.12345 for i in range(4)}
    results = [
        make_result("deep_ens", 5, seed, settings, task="cifar_vgg", changed=list(settings))
        for seed in (0, 1)
        for settings in ({}, long)
    ]
    *given, _ = write_runs(tmp_path, *results, make_result("snapshot"))
    (tmp_path / "shift.csv").write_text("task,method,from an earlier report")
    terminal = report.build(tmp_path, [*given, tmp_path / "absent"])
    shown, skipped = terminal.split("Skipped: ")
    assert max(map(len, shown.splitlines())) <= 100
    assert re.search(r"single network .*\n +paper +0\.9361 +0\.2308", shown)
    assert re.search(r"paper +5\.25", shown)
    assert "snapshot" not in shown and "absent" in skipped
    assert not (tmp_path / "shift.csv").exists()


def test_figures_stay_legible_in_a_large_sweep(tmp_path):
    sizes = [make_result("deep_ens", size, skill=1) for size in (2, 3, 4)]
    noises = [make_result(size=2, settings={"method.noise": noise}) for noise in range(12)]
    write_runs(tmp_path, *sizes, *noises)
    with canvas.styled():
        drawn = charts.draw(setups.load(tmp_path, None)[0], canvas.palette([]))
        figure, caption = next((f, c) for name, f, c in drawn if name == "ensemble_size")
    curves = [(line.get_color(), len(line.get_xdata())) for line in figure.axes[0].lines]
    assert curves == [("#0072B2", 4)] + [("#D55E00", 2)] * 9
    assert "10 of 15" in caption


def test_a_checkpoint_with_no_history_and_nothing_held_out(tmp_path):
    member = network("member 1", 1, history=[{"epoch": 1, "loss": 0.5, "seconds": 1.0}])
    networks = [network("SeedNet", 0, is_member=False, existed=True), member]
    write_runs(tmp_path, make_result(size=1, networks=networks, tuning=None, conformal=None))
    assert "cost is unknown" in report.build(tmp_path).replace("\n", " ")
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "unknown cost" in page and "Too few held-out images" in page
    assert "Training loss" in "".join(figure_texts(page))


@pytest.mark.parametrize(
    ("seeds", "skill", "said", "unsaid"),
    [
        (1, 2.99, "With one seed", "it is worse"),
        (3, 2.99, ": a tie.", "With one seed"),
        (3, 1.5, "it is worse", "tie"),
    ],
)
def test_the_answer_is_honest(tmp_path, seeds, skill, said, unsaid):
    skills = {"deep_ens": 3.0, "hatch_b": skill}
    write_runs(
        tmp_path, *(make_result(m, seed=i, skill=skills[m]) for m in skills for i in range(seeds))
    )
    found = setups.load(tmp_path, None)[0]
    text = " ".join(answer(found, against_best(found)))
    assert said in text and unsaid not in text


def test_an_ensemble_that_is_no_better_than_its_single_network_is_named(tmp_path):
    write_runs(tmp_path, make_result(skill=1, single=make_result().test.pooled))
    text = " ".join(answer(setups.load(tmp_path, None)[0], []))
    assert "No better in NLL than its own single network: Hatch Ens B" in text


def test_the_best_is_chosen_on_held_out_images(tmp_path):
    lucky = make_result("deep_ens", skill=1, test=make_result(skill=4).test, extras=True)
    unranked = make_result("snapshot", skill=5, tuning=None, conformal=None, extras=True)
    write_runs(tmp_path, lucky, make_result(skill=2, extras=True), unranked)
    found = setups.load(tmp_path, None)[0]
    text = " ".join(answer(found, against_best(found)))
    assert text.startswith("Hatch Ens B ×3 has the lowest held-out NLL")
    assert "Not ranked, for lack of held-out images: Snapshot" in text
    assert "Hatch Ens B" in next(charts.draw(found, canvas.palette([])))[2]
    assert "Hatch Ens B" in next(pictures.draw(found))[2]


def test_a_rebuild_clears_old_figures_and_drafts_but_not_the_users_files(
    built, tmp_path, no_figures
):
    directory = shutil.copytree(built[0], tmp_path / "copy")
    folder = directory / "figures"
    first, *_ = sorted(folder.iterdir())
    mine = {
        shutil.copy(first, folder / "digits-cost.pdf"),
        folder / "notes.pdf",
        directory / ".a.onnx.0123abcd.draft",
    }
    for file in (
        *mine,
        folder / ".a-cost.pdf.0123abcd.draft",
        directory / ".report.html.0123abcd.draft",
    ):
        file.touch()
    (directory / "report.html").unlink()  # as if the write had been killed before it
    report.build(directory)
    assert {*folder.iterdir(), *directory.glob(".*")} == mine


def test_runs_on_different_images_are_not_ranked_together(tmp_path):
    write_runs(tmp_path, make_result(settings={"data": "a"}), make_result(settings={"data": "b"}))
    titles = list(setups.comparable(setups.load(tmp_path, None)[0]))
    assert titles == ["digits (data=a)", "digits (data=b)"]


def test_the_report_imports_nothing_slow():
    code = "import sys, hatchrun.report; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "hydra", "sklearn", "scipy", "matplotlib.pyplot"} & set(loaded)


@pytest.mark.full
@pytest.mark.parametrize("width", [360, 1400])
def test_in_a_browser_every_figure_loads_and_nothing_overflows(built, tmp_path, width):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    # A frame, because a headless window is never narrower than 500 pixels.
    (tmp_path / "frame.html").write_text(
        f"""<meta charset="utf-8"><iframe width="{width}"></iframe><script>
        const frame = document.querySelector("iframe");
        frame.srcdoc = new TextDecoder().decode(Uint8Array.from(
            atob("{base64.b64encode(built[2].encode()).decode()}"), c => c.charCodeAt(0)));
        onload = () => {{
            const page = frame.contentDocument, root = page.documentElement;
            document.body.textContent = [
                "figures", [...page.images].filter(image => image.naturalWidth).length,
                "overflow", root.scrollWidth - root.clientWidth,
                "bold", page.querySelectorAll("b").length].join(" ");
        }};</script>"""
    )
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = ["--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet)]
    flags += [f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom"]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    command = [browser, *flags, (tmp_path / "frame.html").as_uri()]
    assert "figures 12 overflow 0 bold 0" in subprocess.check_output(command, text=True, timeout=90)
