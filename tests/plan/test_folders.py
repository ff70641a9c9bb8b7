from pathlib import Path

import pytest

from stagestorm.engine.session import plans_in


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := Path("demo")).mkdir()
    return folder


def test_a_folder_of_plans_comes_before_the_ready_plan_of_its_name(folder):
    (folder / "mine.yaml").write_text("load: smoke")
    assert plans_in("demo") == [folder / "mine.yaml"]


@pytest.mark.parametrize("files", [{"cases.yaml": "[hi]"}, {"plan.yaml": "load:", "run.json": ""}])
def test_a_folder_with_no_plan_and_a_run_folder_do_not(folder, files):
    for name, text in files.items():
        (folder / name).write_text(text)
    assert plans_in("demo") == ["demo"]
