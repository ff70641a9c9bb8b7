import base64
import json
import os
import random
import stat
import subprocess
import sys
from urllib.parse import quote

import pytest

from stagestorm.masking import Secrets, is_secret_name, learned, mask_logs
from stagestorm.masking.names import looks_random
from stagestorm.plan.draft import masked
from stagestorm.processes.log_limit import trim_logs
from stagestorm.processes.supervisor import Supervisor, log_tail
from stagestorm.record.folder import RunFolder
from stagestorm.record.rows import Detail

KEY = "s3cr3t-0123456789"


def test_names():
    secret = ["api_key", "X-Auth-Token", "dbPassword", "API_KEY_2", "api_keys", "SECRET_KEY_BASE"]
    assert [name for name in secret if not is_secret_name(name)] == []
    assert not any(map(is_secret_name, ["max_tokens", "key", "PWD", "tokenizer", ""]))


@pytest.mark.parametrize(
    "settings",
    [
        {"args": {"api_key": KEY}},
        {"api_keys": [KEY]},
        {"headers": {"Authorization": f"Bearer {KEY}"}},
        {"upstream": f"postgres://me:{KEY}@localhost/db"},
        {"upstream": f"postgres://me@server:{KEY}@localhost/db"},
        {"upstream": f"me:{KEY}@localhost:6379"},
        {"OTEL_EXPORTER_OTLP_HEADERS": f"Authorization=Bearer {KEY}"},
        {"OPENAI_KEYS": f"a1b2c3d4e5,{KEY}"},
        {"DBPASS": KEY},
        {"upstream": f"https://{KEY}@localhost/"},
        {"upstream": f"http://localhost/?a=1&key={KEY}"},
        {"command": f"serve --api-key {KEY}"},
        {"command": f"serve --token={KEY}"},
        {"command": ["serve", "--api-key", KEY]},
        {"command": f"serve -H 'Authorization: Bearer {KEY}'"},
        {"auth": ["elastic", KEY]},
        {"headers": {"X-Auth": KEY}},
        {"headers": {"X-Gateway": f"Bearer {KEY}"}},
        {"headers": {"Cookie": f"theme=dark; sess={KEY}"}},
        {"headers": {"Authorization": "Basic " + base64.b64encode(f"a:{KEY}".encode()).decode()}},
        {"conn": f"Server=db;Uid=sa;Pwd={{{KEY}}};"},
        {"conn": f"Server=db; Password = {KEY} ;"},
        {"conn": f"host=db password='{KEY}' user=me"},
        {"conn": f"AccountName=a;AccountKey={KEY};EndpointSuffix=core.windows.net"},
        {"config": json.dumps({"user": "me", "client_secret": KEY})},
        {"alert_webhook_url": f"https://chat.invalid/hooks/{KEY}"},
    ],
)
def test_a_secret_is_found_wherever_it_is_set(settings):
    secrets = Secrets.find(settings, {})
    assert secrets.mask(f"refused {KEY}") == "refused ***"
    assert KEY not in str(masked(settings, ("target",), secrets))


@pytest.mark.parametrize("spell", [repr, json.dumps, lambda text: quote(text, safe="")])
def test_escaping_does_not_get_a_secret_past(spell):
    password = 'tr0ub"a\\dor/é'
    assert "tr0ub" not in Secrets([password]).mask(spell(password))


@pytest.mark.parametrize("scheme", ["http://", ""])
@pytest.mark.parametrize("login", ["bob:open/se#same", "bob@corp:opensesame", "bob:123/sesame"])
def test_a_company_proxys_password_is_masked_however_it_is_written(scheme, login):
    mask = Secrets.find({}, {"https_proxy": f"{scheme}{login}@proxy"}).mask
    assert mask(f"{login}@proxy") == f"{login.partition(':')[0]}:***@proxy"
    assert mask(base64.b64encode(login.encode()).decode()) == "***"


def test_a_slash_in_a_password_is_told_from_the_one_after_a_port():
    urls = {"A": "postgres://me:ab/cd+efgh@db/app", "B": "http://localhost:8000/users/bob@corp"}
    assert Secrets.find({}, urls).values == ["ab/cd+efgh"]


def test_the_key_of_a_field_is_no_secret():
    settings = {"answer_key": "answer", "id_key": "doc_id", "output_keys": ["text", "sources"]}
    assert Secrets.find(settings, {}).values == []


def test_ordinary_words_are_left_alone():
    secrets = Secrets.find({"prompt": "Forgot password: click here"}, {"USE_TOKEN": "yes"})
    assert secrets.mask("yes, click here") == "yes, click here"


def test_an_excerpt_never_ends_in_half_a_secret():
    assert Secrets([KEY]).excerpt("x" * 15 + KEY + "y" * 50, 20) == "x" * 15 + "***yy…"


def test_a_key_in_a_query_is_masked_though_nobody_told_us_of_it():
    assert Secrets().mask("GET /q?api_key=sk-1&page=2") == "GET /q?api_key=***&page=2"


@pytest.mark.parametrize(
    "name",
    [
        "OPENAI_API_KEY_STAGING",
        "OPENAI_API_KEY_ALICE",
        "GITHUB_PAT",
        "DB_PASSWORD_PROD",
        "DB_PASSWORD_REPLICA",
        "SLACK_WEBHOOK_URL",
        "SENTRY_DSN",
        "ES_PW",
        "INTERNAL_AUTH",
        "GATEWAY_JWT",
        "HF_TOKEN_DEV",
        "MYSQL_PWD",
        "AUTHTOKEN",
        "AWS_SECRET_ACCESS_KEY",
    ],
)
def test_a_variable_is_a_secret_by_its_name_alone(name):
    assert Secrets.find({}, {name: "made-up-value"}).mask("got made-up-value") == "got ***"


def test_of_an_address_only_the_secret_part_is_masked_if_it_has_one():
    variables = {
        "SENTRY_DSN": "https://abc123def456@o1.ingest.invalid/42",
        "ALERT_WEBHOOK": "https://chat.invalid/api/hooks/7/aB3dE6gH9j",
    }
    mask = Secrets.find({}, variables).mask
    assert [*map(mask, variables.values())] == ["https://***@o1.ingest.invalid/42", "***"]
    assert mask("chat.invalid: /api/hooks/7/aB3dE6gH9j") == "chat.invalid: /api/hooks/7/***"


def test_ordinary_variables_stay_readable():
    variables = {
        "MAX_TOKENS": "100000000",
        "TOKENIZERS_PARALLELISM": "false",
        "SSH_AUTH_SOCK": "/run/user/1000/keyring/ssh",
        "KEY_FILE": "certs/server2024.key",
        "TLS_KEY": "/etc/ssl/private/site.key",
        "GOOGLE_APPLICATION_CREDENTIALS": "/usr/share/account.json",
        "TOKEN_URL": "https://login.invalid/oauth2/token",
        "TOKEN_ENCODING": "cl100k_base",
        "TOKEN_COUNTER": "gpt-4o-mini",
        "API_KEY_HEADER": "X-Api-Key",
        "SECRET_STAGE": "production",
        "KEY_VAULT": "team-vault-west",
        "ROUTING_KEY": "orders.created",
        "PASSWORD_MIN_LENGTH": "12",
        "POSTGRES_PASSWORD": "postgres",
        "AUTH": "keycloak",
        "DATABASE_DSN": "postgresql://localhost:5432/app",
        "WEBHOOK_URL": "http://localhost:8000/api/webhook",
        "DBUS_SESSION_BUS_ADDRESS": "unix:path=/run/user/1000/bus",
        "REPORTS_DSN": "host=localhost dbname=reports",
        "CACHE_DSN": "{host}:{port}",
        "CHAT_WEBHOOK_URL": "http://{host}:{port}/hook",
        "HOSTNAME": "3f9a1c27be04",
        "PWD": "/home/me/app",
    }
    secrets = Secrets.find({}, variables)
    assert secrets.values == []
    # Where a plan states a password, its place gives it away, whatever it is.
    hidden = {
        name for name, value in variables.items() if secrets.mask_setting(name, value) == "***"
    }
    assert hidden == {"SECRET_STAGE", "POSTGRES_PASSWORD"}


def test_what_looks_like_a_credential():
    ordinary = [
        "gpt-4o-mini",
        "ft:gpt-4o-mini:acme::9abCd3Xy",
        "0.123456789",
        "docs/**/*",
        "*.example.com",
        "%(message)s",
        "claude-3-5-sonnet-20241022",
        "meta-llama/Llama-3.1-8B-Instruct",
        "8080",
        "200/s",
        "anthropic.claude-3-5-sonnet-20240620-v1:0",
        "Mixtral-8x7B-Instruct-v0.1",
        "all-MiniLM-L6-v2",
        "production",
        "Qwen2.5-72B-Instruct-GPTQ-Int4",
        "starcoder2:15b",
        "text-embedding-3-small",
        "us-east-1",
        "app:answer_v2",
        "2024-10-01-preview",
        "res01abc22.openai.azure.com:443",
        "cases20240101.csv",
        "/tmp/tmpab12cd34/x",
        "RecursiveCharacterTextSplitter",
        "me@example.com",
    ]
    assert [*filter(looks_random, ordinary)] == []
    credentials = ["hunter22", "Tr0ub4dor&3", "xKqWmZpLbNvCtRsD", "mock-aaaa1111bbbb", "p@ss!word"]
    assert all(map(looks_random, [*credentials, "123e4567-e89b-12d3-a456-426614174000"]))


BODY = "Ab3dEf6hIj9kLm2nOp5qRs8tUv1wXy4zAb7dEf0h"
PEM = "\n".join(["-----BEGIN RSA PRIVATE" + " KEY-----", *[BODY] * 25, "Zm8="])
PEM += "\n-----END RSA PRIVATE KEY-----"
PREFIXES = [
    "sk-",
    "sk-proj-",
    "sk-ant-api03-",
    "sk_live_",
    "AIza",
    "ghp_",
    "github_pat_",
    "xoxb-",
    "hf_",
    "gsk_",
    "glpat-",
]


@pytest.mark.parametrize(
    "key",
    [
        *(prefix + BODY for prefix in PREFIXES),
        "AKIA" + BODY[:16].upper(),
        f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{BODY}",
        PEM,
        PEM.replace("\n", "\\n"),
        PEM[:111],
    ],
)
def test_a_well_known_shape_is_masked_though_nobody_told_us_of_it(key):
    assert Secrets().mask(f"bad key '{key}', sorry") == "bad key '***', sorry"
    assert Secrets().excerpt(f"bad key:\\n{key}", 20) == "bad key:\\n***"


@pytest.mark.parametrize(
    "text", ["Bearer %s", "{'x-api-key': '%s'}", 'body: "{\\"password\\": \\"%s\\"}"', "Pwd=%s;"]
)
def test_a_value_beside_a_telling_name_is_masked(text):
    assert Secrets().mask(text % BODY) == text % "***"


def test_an_ordinary_log_is_left_as_it_is():
    log = """
        task-0123456789abcdef0123456789 at disk-usage-report-2024-01-01, sk-learn-compatible-wrapper
        request 123e4567-e89b-12d3-a456-426614174000 chatcmpl-Ab3dEf6hIj9kLm2nOp5qRs8tUv1
        GET /v1/models?max_tokens=4096&key=colour hf_hub_download ghost_writer ASIA-PACIFIC
        client = OpenAI(api_key=settings.openai_api_key, password=os.environ["DB_PASSWORD"])
        Bearer authentication failed. Basic configuration. password: required; secret: <hidden>
    """
    assert Secrets().mask(log) == log


def test_a_plain_name_is_kept_since_verdicts_depend_on_it():
    secrets = Secrets(["deadline", KEY])
    assert Detail("deadline", KEY, "the deadline").masked(secrets)[:3] == (
        "deadline",
        "***",
        "the ***",
    )


def test_an_excerpt_of_many_secrets_ends_in_no_part_of_one():
    text = " ".join([KEY * 3] * 200)
    assert {c for n in range(1, 99) for c in Secrets([KEY * 3]).excerpt(text, n)} == set("* …")


def test_each_of_thousands_of_tokens_is_masked_wherever_it_lies():
    draw = random.Random(1)
    tokens = [draw.randbytes(20).hex()[: draw.randint(12, 40)] for _ in range(2000)]
    secrets = Secrets(tokens)
    for number, token in enumerate(tokens):
        before, after = "x" * (number % 9), "y" * (number % 5)
        assert secrets.mask(before + token + after) == f"{before}***{after}"


def test_env_files_are_read_beside_and_above(tmp_path):
    (app := tmp_path / "app/.env").mkdir(parents=True)
    os.mkfifo(app.with_name("pipe.env"))
    (tmp_path / ".env").write_text("export A_TOKEN='from above' # note\nnot a line\nENV=production")
    app.with_name(".env.local").write_text(f'ODD={KEY}\nSIGNER_KEY="line-one-of-a-key\nand two"')
    mask = Secrets.find({}, {}, [str(app.parent)]).mask
    assert mask(f"from above, {KEY}, line-one-of-a-key, production") == "***, ***, ***, production"


LOADS_LATER = """
import os
from stagestorm.outbound.inprocess.install import install
install()
from dotenv import dotenv_values
dotenv_values("settings.conf")
os.environ.update(LATE_API_KEY="set-by-the-code", MODEL="gpt-4o-mini")
for number in range(1000):
    os.environ["TRACE"] = str(number)
"""


def test_variables_that_a_process_loads_are_learned_once(tmp_path):
    (tmp_path / "settings.conf").write_text("DB_PASSWORD=read-and-never-set")
    secrets, sizes = Secrets(), set()
    with Supervisor(secrets=secrets) as supervisor:
        for _ in range(2):
            command = [sys.executable, "-c", LOADS_LATER]
            subprocess.run(command, cwd=tmp_path, env=os.environ | secrets.environment, check=True)
            sizes.add(len(supervisor.learned.read_text().splitlines()))
    assert sizes == {35}
    assert secrets.mask("set-by-the-code read-and-never-set gpt-4o-mini") == "*** *** gpt-4o-mini"


def test_credentials_in_headers_are_learned_within_a_bound(tmp_path, monkeypatch):
    monkeypatch.setenv(learned.VARIABLE, str(file := tmp_path / "learned"))
    secrets, watch = Secrets.of_run([]), learned.HeaderWatch()
    for number in range(20_000):
        watch.see("busy", {b"authorization": b"Bearer token-%032d" % number})
    headers = {
        b"authorization": b"Bearer seen-much-later",
        b"api-key": b"a-plain-key",
        b"cookie": b"env=production; sid=c00k1e-a1b2c3d4",
        b"idempotency-key": b"order-a1b2c3d4",
        b"x-request-id": b"req-a1b2c3d4e5",
    }
    watch.see("fallback", headers)
    assert file.stat().st_size < 200_000
    assert secrets.mask(f"token-{7:032} seen-much-later a-plain-key c00k1e-a1b2c3d4") == (
        "*** *** *** ***"
    )
    assert secrets.mask(kept := "production order-a1b2c3d4 req-a1b2c3d4e5") == kept


@pytest.mark.parametrize("keeper_dies", [False, True])
def test_logs_are_private_until_they_are_masked(tmp_path, keeper_dies):
    def modes():
        return [stat.S_IMODE(path.stat().st_mode) for path in (folder.logs, log)]

    umask = os.umask(0o027)
    try:
        folder = RunFolder.claim("a", tmp_path)
        with Supervisor(folder.logs) as supervisor:
            (log := supervisor.log_of("actor-0")).write_text(f"sent {KEY}")
            learned.Learned(supervisor.learned).write([KEY])
            assert modes() == [0o700, 0o600]
            if keeper_dies:
                supervisor._reaper.kill()
    finally:
        os.umask(umask)
    assert (modes(), log.read_text()) == ([0o750, 0o640], "sent ***")


@pytest.mark.parametrize("length", range(3000, 4100, 137))
def test_no_cut_of_a_log_leaves_part_of_a_secret(tmp_path, monkeypatch, length):
    log = tmp_path / "a.log"
    log.write_text(f"{'x' * 5000} {BODY * 30} {'y' * length}")
    assert BODY[:8] not in log_tail(log)

    text = f"{'x' * length}\n{PEM}\n{'y' * 9000}\n{PEM}\n{'z' * length}\n"
    log.write_text(text)
    assert BODY not in log_tail(log)
    monkeypatch.setattr("stagestorm.masking._CHUNK_BYTES", 4096)
    mask_logs(tmp_path, Secrets())
    assert log.read_text() == text.replace(PEM, "***")

    log.write_text(text)
    trim_logs(tmp_path, 10_000, 4096)
    mask_logs(tmp_path, Secrets())
    assert BODY not in log.read_text()
