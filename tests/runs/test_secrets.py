"""No secret can be read from a run, while it goes or after its coordinator has been killed."""

import io
import stat

import pandas as pd
import pytest

from command import start, steady
from processes import wait_until
from stagestorm.engine.storage import open_run
from stagestorm.judge.verdict import judge
from stagestorm.report.html import write_report

APP = """
import os, urllib.request
from dotenv import load_dotenv

load_dotenv("config/app.conf")

def answer(name, **args):
    token = open("token").read()
    request = urllib.request.Request(os.environ["API"], headers={"x-api-key": token})
    echoed = urllib.request.urlopen(request).read().decode()
    said = f"{os.environ['LATE_TOKEN']} {os.environ['GITHUB_PAT']} {args['odd']} {echoed}"
    print(said)
    raise PermissionError(f"{args['model']}: {said}")
"""
SERVICE = """
import http.server, sys
from dotenv import dotenv_values

password = dotenv_values("config/service.conf")["DB_PASSWORD_PROD"]

class Echo(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        print(said := f"{self.headers['x-api-key']} {password}", flush=True)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(said.encode())

http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), Echo).serve_forever()
"""
PLAN = f"""
    target: {{function: "leaky:answer", actors: 1, args: {{odd: "${{ODD}}", model: "${{MODEL}}"}}}}
    services: {{api: {{command: "{{python}} service.py {{port}}", ready: /}}}}
    dependencies: {{api: {{service: api, env: API}}}}
    load: {steady("20/s", "30s")}
"""
FILES = {
    "leaky.py": APP,
    "service.py": SERVICE,
    "token": "leaked-header",
    "config/app.conf": "LATE_TOKEN=leaked-dotenv",
    "config/service.conf": "DB_PASSWORD_PROD=leaked-service",
}
ENV = {"GITHUB_PAT": "leaked-shell", "ODD": "leaked-x9Kq2mZp71", "MODEL": "gpt-4o-mini"}


def text_of(path):
    content = path.read_bytes()
    is_table = path.suffix == ".parquet"
    return pd.read_parquet(io.BytesIO(content)).to_csv() if is_table else content.decode()


@pytest.mark.long
def test_no_secret_is_in_what_a_killed_run_leaves(tmp_path):
    (tmp_path / "config").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    run = start(tmp_path, PLAN, env=ENV)
    logs = run.out / "logs"
    run.until(lambda: "PermissionError" in run.metrics())
    assert "leaked" not in run.metrics()
    assert "leaked-header" in (logs / "service-api.log").read_text()
    assert {stat.S_IMODE(path.stat().st_mode) & 0o77 for path in (logs, *logs.iterdir())} == {0}
    run.process.kill()
    run.process.wait()
    wait_until(lambda: logs.stat().st_mode == run.out.stat().st_mode)

    write_report(run.out, judge(recording := open_run(run.out)), recording)
    texts = {path.name: text_of(path) for path in run.out.rglob("*") if path.is_file()}
    assert [name for name, text in texts.items() if "leaked" in text] == []
    assert "gpt-4o-mini: *** *** *** *** ***" in texts["requests.parquet"]
    assert "*** ***" in texts["service-api.log"]
    assert 'model: "${MODEL}"' in texts["plan.yaml"]
