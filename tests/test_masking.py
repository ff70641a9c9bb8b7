import json
from urllib.parse import quote

import pytest

from stagestorm.masking import Secrets, is_secret_name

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
        {"upstream": f"me:{KEY}@localhost:6379"},
        {"upstream": f"https://{KEY}@localhost/"},
        {"upstream": f"http://localhost/?a=1&key={KEY}"},
        {"command": f"serve --api-key {KEY}"},
        {"command": f"serve --token={KEY}"},
        {"command": ["serve", "--api-key", KEY]},
        {"command": f"serve -H 'Authorization: Bearer {KEY}'"},
    ],
)
def test_a_secret_is_found_wherever_it_is_set(settings):
    secrets = Secrets.find(settings, {})
    assert secrets.mask(f"refused {KEY}") == "refused ***"
    assert KEY not in str(secrets.mask_data(settings))


@pytest.mark.parametrize("spell", [repr, json.dumps, lambda text: quote(text, safe="")])
def test_escaping_does_not_get_a_secret_past(spell):
    password = 'tr0ub"a\\dor/é'
    assert "tr0ub" not in Secrets([password]).mask(spell(password))


def test_ordinary_words_are_left_alone():
    secrets = Secrets.find({"prompt": "Forgot password: click here"}, {"USE_TOKEN": "yes"})
    assert secrets.mask("yes, click here") == "yes, click here"


def test_an_excerpt_never_ends_in_half_a_secret():
    assert Secrets([KEY]).excerpt("x" * 15 + KEY + "y" * 50, 20) == "x" * 15 + "***yy…"


def test_a_key_in_a_query_is_masked_though_nobody_told_us_of_it():
    assert Secrets().mask("GET /q?api_key=sk-1&page=2") == "GET /q?api_key=***&page=2"
