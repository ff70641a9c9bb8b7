"""The values of `--allow-host`, wherever they are given."""

import pytest
from typer.testing import CliRunner

import stagestorm
from stagestorm.cli import app
from stagestorm.errors import SetupError
from stagestorm.plan.address import checked_hosts
from stagestorm.plan.loader import load_plan


def test_names_addresses_and_patterns_are_taken_as_they_are():
    hosts = ["API.example.com.", "my_db", "*.example.com", "*", "10.0.0.*", "::2", "[2001:db8::7]"]
    assert checked_hosts(iter(hosts)) == hosts


@pytest.mark.parametrize(
    ("value", "said"),
    [
        ("https://me:hunter2@api.invalid/v1?key=hunter2", "Write 'api.invalid'."),
        ("api.invalid:443", "Write 'api.invalid'."),
        ("api.invalid/v1", "Write 'api.invalid'."),
        ("https://*.api.invalid", "Write '*.api.invalid'."),
        ("[2001:db8::7]:443", "Write '2001:db8::7'."),
        (".api.invalid", "write '*.api.invalid'."),
        ("a.invalid, b.invalid", "is 2 hosts"),
        ("10.0.0.0/8", "is a network"),
        ("", "is empty"),
        ("a..b", "'a..b' is not a host"),
        ("me:hunter2@[", "is not a host"),
        (443, "not int"),
    ],
)
def test_a_mistake_is_named_with_what_would_work(value, said):
    with pytest.raises(SetupError) as refused:
        checked_hosts(["fine.invalid", value])
    assert said in str(refused.value)
    assert "hunter2" not in str(refused.value)


@pytest.mark.parametrize("command", ["run", "check", "capacity", "explore", "schedule", "init"])
def test_every_command_checks_them(command):
    done = CliRunner().invoke(app, [command, "--allow-host", "api.invalid:443", "absent.yaml"])
    assert (done.exit_code, "Write 'api.invalid'." in done.output) == (2, True)


def test_the_python_api_checks_them():
    with pytest.raises(SetupError, match=r"allow_hosts: .*Write 'api\.invalid'"):
        stagestorm.run("absent.yaml", allow_hosts="https://api.invalid")


def test_a_plan_checks_the_hosts_that_it_expects_to_be_refused():
    plan = {"target": {"function": "a:b"}, "load": "smoke"}
    with pytest.raises(SetupError, match=r"expect_refused\[1\]: .*Write 'b\.invalid'"):
        load_plan(plan | {"outbound": {"expect_refused": ["*.a.invalid", "https://b.invalid"]}})


def test_init_keeps_them_in_the_commands_that_it_prints(tmp_path):
    args = ["init", "https://a.invalid/ask", "--out", str(tmp_path / "plan.yaml")]
    done = CliRunner().invoke(app, [*args, "--allow-host", "*.b.invalid"])
    assert done.output.count("--allow-host '*.b.invalid' --allow-host a.invalid") == 3
