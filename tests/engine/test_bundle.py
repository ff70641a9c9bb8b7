import zipfile

import pytest

from stagestorm.engine import bundle
from stagestorm.errors import SetupError
from stagestorm.plan.model import Plan
from stagestorm.plan.target import Target
from stagestorm.worker.case_store import write_case_store

CASES = {"cases", "cases.offsets"}


def packed(top, reference, search_paths, *files):
    for name in files:
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text("x" * 100)
    write_case_store(top / "store", [{"input": "hi"}])
    plan = Plan.model_construct(target=Target.model_validate({"function": reference}))
    folders = [str(top / p) for p in search_paths]
    inside = bundle.pack(top / "out.zip", plan, folders, top / "store")
    with zipfile.ZipFile(top / "out.zip") as archive:
        return {name for name in archive.namelist() if name[-1] != "/"}, inside


def test_code_and_data_travel_but_not_keys_environments_or_runs(tmp_path):
    kept = ["app.py", "data/a.json", "plans/p.yaml", "runs/notes.txt"]
    left = [".env", ".git/HEAD", "env/pyvenv.cfg", "env/a.py", "runs/1/run.json", "runs/1/logs/a"]
    files = [f"shop/{name}" for name in kept + left]
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "loop").symlink_to(tmp_path / "shop")
    names, search_paths = packed(tmp_path, "app:f", ["shop/plans", "shop"], *files)
    assert names == CASES | {f"code-1/{name}" for name in kept}
    assert search_paths == ["code-1/plans", "code-1"]


def test_a_plan_outside_the_working_folder_takes_both_along(tmp_path):
    names, search_paths = packed(tmp_path, "x/f.py:f", ["a", "b"], "a/x/f.py", "b/data")
    assert (names - CASES, search_paths) == ({"code-0/x/f.py", "code-1/data"}, ["code-0", "code-1"])


def test_installed_code_stays_where_it_is(tmp_path):
    assert packed(tmp_path, "json:dumps", ["a"], "a/other.py") == (CASES, ["."])


def test_too_much_is_refused_with_the_largest_file(tmp_path, monkeypatch):
    monkeypatch.setattr(bundle, "MAX_BYTES", 50)
    with pytest.raises(SetupError, match=r"largest file is .*app\.py"):
        packed(tmp_path, "app:f", ["a"], "a/app.py")
