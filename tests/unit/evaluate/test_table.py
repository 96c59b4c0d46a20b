import csv
import io
import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from eagle_swap.errors import DataError
from eagle_swap.evaluate import Evaluation, HostReport, build_table
from helpers.cli import run_command

RELEASED_DIRECTORY = Path(__file__).parents[2] / "released" / "format-1"
NAMES = [
    "=HYPERLINK(1);+2",
    "[a](http://b.c) <img src=x> *d* _e_ `f` | &amp; $g$ www.h.org",
    r"*\input{/x} 5% a_b #1 ~^ -- " + '"q"',
    "@first\nsecond",
]


class CellParser(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(" ".join(data.split()))


def build_evaluation(benchmark="pope", before=60.0, after=70.0, verdict="better", metric="accuracy", **protocol):
    change = after - before
    return Evaluation(
        120,
        20,
        {metric: before},
        {metric: after},
        {metric: change},
        {metric: (change - 3, change + 3)},
        verdict,
        protocol={"benchmark": benchmark, "model": "host", "label": "eagle.pt", **protocol},
        harmed_metrics=(metric,) if verdict == "worse" else (),
    )


def write_results(directory, *evaluations, tower_digests=()):
    for index, evaluation in enumerate(evaluations):
        (directory / f"run{index}").mkdir()
        (directory / f"run{index}" / "result.json").write_text(json.dumps({"format": 1, **evaluation.as_dict()}))
    for index, digest in enumerate(tower_digests):
        (directory / f"run{index}" / "run.json").write_text(json.dumps({"answers": {"after": {"tower": digest}}}))
    return build_table(directory)


def list_rows(table):
    return [(row["model"], row["tower"], row["verdict"], *row["benchmarks"]) for row in table.as_dict()["rows"]]


def test_build_table_merges_benchmarks_into_the_papers_two_tables(tmp_path):
    merlim = build_evaluation("merlim", 50, 40, "worse", "precision")
    table = write_results(tmp_path, build_evaluation("mmvp", 14, 15.333), merlim, build_evaluation())
    lines = [line for line in table.render().splitlines() if line.startswith("|") and "---" not in line]
    assert lines == [
        "| Model | Visual encoder | POPE Acc ↑ | MMVP Acc ↑ | Verdict |",
        "| host | original | 60.00 | 14.00 |  |",
        "| host | eagle.pt | 70.00 (+10.00 [+7.00, +13.00]) | 15.33 (+1.33 [-1.67, +4.33]) | worse |",
        "| Model | Visual encoder | MERLIM Avg ↑ | Verdict |",
        "| host | original | 50.00 |  |",
        "| host | eagle.pt | 40.00 (-10.00 [-13.00, -7.00]) | worse |",
    ]
    _, tuned = csv.DictReader(io.StringIO(table.render("csv")))
    assert [tuned[f"MERLIM precision{key}"] for key in ("", " change", " low")] == ["40.00", "-10.00", "-13.00"]


@pytest.mark.parametrize(
    ("second", "expected_rows"),
    [
        ({}, [("host", "eagle.pt", "better", "POPE")]),
        ({"limit": 120}, [("host", "eagle.pt", "better", "POPE", "POPE (limit 120)")]),
        ({"questions": "/a/re.json"}, [("host", "eagle.pt", "better", "POPE", "POPE (questions re.json)")]),
        ({"tiles": False}, [("host", "eagle.pt", "better", "POPE"), ("host (untiled)", "eagle.pt", "better", "POPE")]),
        ({"after": 71}, [("host", f"eagle.pt (from run{index})", "better", "POPE") for index in range(2)]),
        ({"before": 61}, [(f"host (from run{index})", "eagle.pt", "better", "POPE") for index in range(2)]),
    ],
)
def test_build_table_never_merges_results_that_differ(tmp_path, second, expected_rows):
    rows = list_rows(write_results(tmp_path, build_evaluation(), build_evaluation(**second)))
    assert [row for row in rows if row[1] != "original"] == expected_rows


def test_build_table_separates_different_towers_with_one_name(tmp_path):
    table = write_results(tmp_path, build_evaluation(), build_evaluation("mmvp"), tower_digests="ab")
    assert [row[1] for row in list_rows(table)] == ["original", "eagle.pt (from run0)", "eagle.pt (from run1)"]


def test_build_table_keeps_a_harm_in_the_verdict_when_a_tower_has_two_rows(tmp_path):
    harm = build_evaluation(before=61, after=50, verdict="worse")
    table = write_results(
        tmp_path, build_evaluation(label="other.pt"), harm, build_evaluation("mmvp"), tower_digests="abb"
    )
    assert [row[2] for row in list_rows(table) if row[1] == "eagle.pt"] == ["worse", "worse"]


def test_table_reads_released_results_without_importing_torch():
    paths = [str(RELEASED_DIRECTORY / "result.json"), str(RELEASED_DIRECTORY / "resume" / "answers")]
    script = (
        f"import sys; from eagle_swap.cli import main; main(['table', *{paths!r}], standalone_mode=False); "
        "assert 'torch' not in sys.modules"
    )
    environment = {**os.environ, "PYTHONIOENCODING": "cp1252"}  # as for redirected output on Windows
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, encoding="utf-8")
    assert "| 0/tower.pt | 50.00 (+0.00) | 66.67 (+0.00) |" in output and "no measurable change" not in output


@pytest.mark.parametrize("name", NAMES)
def test_table_keeps_names_as_text_in_each_format(tmp_path, name):
    evaluation = build_evaluation(name, metric=name, model=name, label=name)
    table = write_results(tmp_path, evaluation)
    line = " ".join(name.split())
    markdown_html = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(table.render("markdown"))
    for html in (markdown_html, table._repr_html_()):
        parser = CellParser(html)
        assert parser.texts.count(line) == 3
        assert parser.tags <= {"div", "p", "table", "caption", "thead", "tbody", "tr", "th", "td"}
    assert CellParser(evaluation._repr_html_()).tags <= {"div", "p", "table", "caption", "tr", "th", "td"}
    for delimiter in ",;":
        cells = [cell for row in csv.reader(io.StringIO(table.render("csv")), delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if cell.startswith(tuple("=+-@\t\r"))]
    assert not re.search(r"\\input|(?<!\\)[#_~^]|5%|^\*|\w--", table.render("latex"), re.MULTILINE)


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs pdflatex and pdftotext")
def test_latex_table_typesets_names_literally(tmp_path):
    table = write_results(tmp_path, *(build_evaluation(model=name, label=name) for name in NAMES))
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "table.tex").write_text("\n".join([preamble, table.render("latex"), r"\end{document}"]))
    subprocess.run(["pdflatex", "-halt-on-error", "table.tex"], cwd=tmp_path, check=True, capture_output=True)
    text = subprocess.check_output(["pdftotext", "-layout", "table.pdf", "-"], cwd=tmp_path, text=True)
    assert all(part in text for part in (r"\input{/x} 5%", "<img src=x>", "| &amp; $g$", '-- "q"'))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "has no suite.json or result.json"),
        ({"format": 2}, "has format 2"),
        ({"accuracy": 50}, "is not a result"),
        ({**build_evaluation().as_dict(), "after": {"accuracy": "high"}}, "is not a result"),
        ({"format": 1, "hosts": [{"name": "host"}]}, "is not the result of a suite"),
    ],
)
def test_table_names_the_path_without_a_valid_result(tmp_path, content, message):
    if content:
        (tmp_path / "result.json").write_text(json.dumps(content))
    with pytest.raises(DataError, match=message):
        build_table(tmp_path)
    assert str(tmp_path) in run_command("table", tmp_path, exit_code=1).output


def test_host_report_has_the_worst_verdict_of_any_tower_and_benchmark():
    pope, chair = build_evaluation(), build_evaluation("chair", verdict="no measurable change")
    assert HostReport("host", {"pope": pope, "chair": chair}).verdict == "better"
    pope.others = [build_evaluation(label="other.pt")]
    chair.others = [build_evaluation("chair", after=50, verdict="worse", label="other.pt")]
    report = HostReport.from_dict(json.loads(json.dumps(HostReport("host", {"pope": pope, "chair": chair}).to_dict())))
    assert report.verdict == "worse" and report.tower_verdicts["eagle.pt"].verdict == "better"
