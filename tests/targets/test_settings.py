"""The settings that make no sense, and what is said of them."""

import pytest

from stagestorm.errors import SetupError
from stagestorm.masking import Secrets
from stagestorm.plan.loader import load_plan

URL = "http://localhost:8000/v1"
MULTIPART = {"Content-Type": "multipart/form-data"}


def problems(kind, settings, **more):
    load = {"phases": [{"rate": "1/s", "duration": "1s"}]}
    services = {"api": {"command": "serve {port}"}}
    with pytest.raises(SetupError) as refusal:
        load_plan({"target": {kind: settings}, "load": load, "services": services, **more})
    return str(refusal.value)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"method": "GET"}, "needs a `url`"),
        ("localhost:8000/ask", "must start with http://"),
        ("/ask", "only a path"),
        ("http://localhost:99999/", "needs a port"),
        ("http://localhost\\@127.0.0.2/", "not the address of one server"),
        ("http://{input}/", "cannot choose the server"),
        ("http://localhost{input}", "cannot choose the server"),
        ("http://{input}@localhost/", "cannot choose the server"),
        (f"{URL}#{{input}}", "never sent"),
        (f"{URL}?q={{inptu}}", "http.url: unknown placeholder 'inptu'. Did you mean 'input'?"),
        ({"service": "api", "url": URL}, "only a path"),
        ({"url": URL, "method": "PSOT"}, "Did you mean 'POST'?"),
        ({"url": URL, "headers": {"Host": "{input}"}}, "cannot choose the server"),
        ({"url": URL, "headers": {"A": "1\n2"}}, "line break"),
        ({"url": URL, "headers": {"A b": "1"}}, "not the name of a header"),
        ({"url": URL, "headers": {"A": "1", "a": "2"}}, "twice"),
        ({"url": URL, "headers": {"Content-Length": 1}}, "worked out from the body"),
        ({"url": "http://a:b@localhost", "headers": {"Authorization": "c"}}, "Keep one"),
        ({"url": URL, "body": {"a": ["{metdata.k}"]}}, "Did you mean 'metadata.k'?"),
        ({"url": URL, "body": {"q": "{{input}}"}}, "with single braces"),
        ({"url": URL, "body": {"q": {"input": None}}}, "YAML reads as a mapping"),
        ({"url": URL, "body": '{"q": "{input}",}'}, "http.body: is not valid JSON"),
        ({"url": URL, "body": {"q": "{{ input }}"}}, "as it stands. Write {input}."),
        ({"url": URL, "body": {"q": "{ Input }"}}, "Write {input}."),
        ({"url": URL, "body": "{{.input}}"}, "Write {input}."),
        ({"url": URL, "body": {"q": "{{ metadata.k | tojson }}"}}, "Write {metadata.k}."),
        (f"{URL}?q=$input", "Write {input}."),
        ({"url": URL, "headers": {"Q": "%(input)s"}}, "Write {input}."),
        ({"url": URL, "body": {"q": "{Input}"}}, "Did you mean 'input'?"),
        ({"url": URL, "headers": MULTIPART, "body": "q={input}"}, "mapping of fields"),
        ({"url": URL, "headers": MULTIPART, "body": {"f": {"filename": "a"}}}, "content"),
        ({"url": URL, "headers": {"Content-Type": "text/xml"}, "body": {}}, "sent as JSON"),
        ({"url": URL, "max_reply": "lots"}, "not a size"),
    ],
)
def test_http(settings, said):
    assert said in problems("http", settings)


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"simulate": "openai", "url": URL}, "neither"),
        ({"simulate": "openai", "service": "api"}, "neither"),
        ({"url": URL, "base_url": URL}, "Keep one"),
        ({"url": URL, "params": {"stream": False}}, "Set it beside params"),
        ({"url": URL, "params": {"n": 2}}, "only one is checked"),
        ({"url": URL, "system": "{request-id}"}, "Did you mean 'request_id'?"),
        ({"url": URL, "api_key": "sk-0123456789"}, "only from the environment"),
        ({"url": URL, "api_key_env": "sk-0123456789"}, "not the key itself"),
        ({"url": URL, "api_key_env": "K", "headers": {"authorization": "x"}}, "Keep one"),
    ],
)
def test_openai(settings, said):
    message = problems("openai", settings)
    assert said in message
    assert "0123456789" not in message


@pytest.mark.parametrize(
    ("body", "cases", "said"),
    [
        ({"q": "input"}, ["a", "b"], 'same request for the inputs "a" and "b"'),
        ({"id": "{request_id}"}, [{"turns": ["a", "b"]}], "same request"),
        ({"k": "{metadata.k}"}, [{"input": i, "metadata": {"k": 1}} for i in "ab"], "same request"),
        ({"q": "input"}, "app:cases", "every case of app:cases"),
        ("{input}", [{"input": "a", "messages": [{"role": "user", "content": "b"}]}], "{messages}"),
    ],
)
def test_cases_that_would_not_be_sent(body, cases, said):
    assert said in problems("http", {"url": URL, "body": body}, cases=cases)


@pytest.mark.parametrize(
    ("body", "cases"),
    [
        (None, ["a"]),
        ({"k": "{metadata.k}"}, [{"input": i, "metadata": {"k": i}} for i in "ab"]),
        ({"query": "query($input: In!) { ask(q: $input) { input } }", "v": "{input}"}, ["a", "b"]),
    ],
)
def test_cases_that_are_sent(body, cases):
    load = {"phases": [{"rate": "1/s", "duration": "1s"}]}
    plan = {"target": {"http": {"url": URL, "body": body}}, "load": load, "cases": cases}
    assert len(load_plan(plan).cases.weights) == len(cases)


def test_a_login_is_masked_in_the_form_in_which_it_is_sent():
    secrets = Secrets.find({"url": "http://me:p%40ss@localhost/"}, {})
    assert secrets.mask("got Basic bWU6cEBzcw==") == "got Basic ***"
