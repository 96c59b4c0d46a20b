from pathlib import Path

import pytest

from eagle_swap.errors import ConfigError, DataError
from eagle_swap.evaluate.suite_config import read_suite_config, resolve_location
from eagle_swap.model_catalog import MODELS

BENCHMARKS = "benchmarks: {pope: {questions: q.json}}\n"


def read_suite_text(tmp_path, text):
    path = tmp_path / "suite.yaml"
    path.write_bytes(text.encode())
    return read_suite_config(path)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffHosts: [a]\r\nTowers: [t.pt]\r\nMax-New-Tokens: 4\r\n" + BENCHMARKS,
        "hosts: {a: {max_new_tokens: '4', towers: t.pt}}\nbenchmarks:\n- pope: {questions: q.json}\n",
        "hosts: [{model: a, <<: {max_new_tokens: 4}}]\ntowers: t.pt\nbenchmarks: [{name: pope, questions: q.json}]\n",
        "hosts: {a: }\ntowers: {t.pt: [t.pt]}\nmax_new_tokens: 4\nbenchmarks: [{benchmark: pope, questions: q.json}]\n",
    ],
)
def test_read_suite_config_reads_equivalent_forms_equally(tmp_path, text):
    config = read_suite_text(tmp_path, text)
    assert config.hosts == [("a", "a", [("t.pt", ["t.pt"])], {"max_new_tokens": 4})]
    assert config.benchmarks == [("pope", "pope", {"questions": "q.json"}, None, {})]


def test_read_suite_config_names_towers_by_the_distinct_end_of_their_paths(tmp_path):
    config = read_suite_text(tmp_path, "hosts: a\ntowers: [/x/0/e.pt, /x/1/e.pt, /x/f.pt]\n" + BENCHMARKS)
    assert [tower.name for tower in config.hosts[0].towers] == ["0/e.pt", "1/e.pt", "f.pt"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("towers: t.pt", "`hosts` is missing"),
        ("hosts: a\ntower: t.pt", "Did you mean `towers`"),
        ("hosts: [x/a, y/A]", "'A' more than once"),
        ("hosts: {a: {tiles: 1}}", "`tiles` of the host 'a' must be true or false, not 1"),
        ("hosts: a\nblend: [0.5, half]", "`blend` of the suite must be a number"),
        ("hosts: a\ntowers: [{path: t.pt}]", "must be a path or a name"),
        ("hosts: {a: {towers: []}}\ntowers: t.pt", "No host lists the tower 't.pt'"),
        ("hosts:\xa0a\nlimit: 2", "non-breaking spaces"),
        ("hosts: a\nHosts: b", "`hosts` occurs more than once"),
        ("hosts: a\nhosts: b", "line 3: the key 'hosts' repeats"),
    ],
)
def test_read_suite_config_names_the_invalid_entry(tmp_path, text, message):
    with pytest.raises((ConfigError, DataError), match=f"suite.yaml.*{message}"):
        read_suite_text(tmp_path, BENCHMARKS + text)


def test_resolve_location_never_falls_back_on_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "eagle.pt").touch()
    assert resolve_location("eagle.pt#ema", tmp_path / "runs") == str(tmp_path / "runs" / "eagle.pt#ema")
    assert resolve_location("org/model", tmp_path) == "org/model"
    with pytest.raises(DataError, match="relative to the suite file"):
        resolve_location("runs/eagle.pt", tmp_path / "elsewhere")


def test_paper_suite_has_the_rows_and_columns_of_the_papers_tables():
    config = read_suite_config(Path(__file__).parents[3] / "examples" / "paper_suite.yaml")
    assert [entry.benchmark for entry in config.benchmarks] == ["pope", "mmvp", "merlim"]
    assert [host.model in MODELS and len(host.towers) == 1 for host in config.hosts] == [True] * 6 + [False]
