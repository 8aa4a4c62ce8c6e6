import pytest

import jaxdata as jd
from jaxdata.cli.main import main
from jaxdata.formats.table import Parser


@pytest.fixture(autouse=True)
def tables(tmp_path, monkeypatch):
    pytest.importorskip("pyarrow")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.csv").write_text("1,0\n2,1\n")
    (tmp_path / "b.csv").write_text("3,0\n")


def test_a_later_load_parses_nothing(capsys, monkeypatch):
    assert main(["prepare", "--data=a.csv,b.csv", '--options={"first_label": 1}']) == 0
    assert "a.csv: 2 rows" in capsys.readouterr().out
    monkeypatch.delattr(Parser, "write")
    assert jd.load(["a.csv", "b.csv"], first_label=1)["label"].tolist() == [0, 1, 2]


def test_several_splits(capsys):
    main(["prepare", "--data=sample", "--split=train,test"])
    printed = capsys.readouterr().out
    assert "sample (train)" in printed and "sample (test)" in printed


def test_a_failure_does_not_stop_the_rest(capsys):
    with pytest.raises(SystemExit, match="1 of 2 could not be prepared"):
        main(["prepare", "--data=absent.csv,b.csv"])
    printed = capsys.readouterr()
    assert "absent.csv does not exist" in printed.err and "b.csv: 1 rows" in printed.out


@pytest.mark.parametrize("flags", [[], ["--data=,"]])
def test_data_is_required(flags):
    with pytest.raises(SystemExit, match="--data.*--help"):
        main(["prepare", *flags])
