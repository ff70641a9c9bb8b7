import errno
from pathlib import Path
from typing import get_args

import msgspec
import pytest

from stagestorm.masking import Secrets
from stagestorm.record.fault_problems import NoCall, ProxyFailed, Untested
from stagestorm.record.manifest import AnyReason, Manifest, Outline
from stagestorm.record.outbound import Contact, SimulatorBypassed
from stagestorm.record.problems import DiskFailed, Reason

SECRET = "hunter2-hunter2"
EXAMPLES = {str: f"a {SECRET}", int: 2, float: 0.5, bool: True, tuple[str, ...]: ("db",)}
EXAMPLES[tuple[Contact, ...]] = (Contact("127.0.0.9", 8099, "allowed"),)


def example_of(kind):
    required = (field for field in msgspec.structs.fields(kind) if field.required)
    return kind(
        *(EXAMPLES.get(field.type, "lift" if kind is ProxyFailed else 28) for field in required)
    )


@pytest.mark.parametrize("kind", get_args(AnyReason))
def test_each_kind_is_saved_as_data_and_shown_as_a_sentence_with_no_secret(kind):
    reason = example_of(kind).masked(Secrets([SECRET]).mask)
    saved = msgspec.json.encode(reason)
    assert msgspec.json.decode(saved, type=AnyReason) == reason
    assert SECRET not in f"{saved} {reason}"


def test_its_node_and_log_frame_the_sentence():
    reason = ProxyFailed("inject", "db", "it hung", "slow", node="node-1", log="proxy.log")
    assert str(reason) == "On node-1: Could not inject slow on db: it hung. See logs/proxy.log."
    assert msgspec.to_builtins(reason)["kind"] == "proxy_failed"


def test_a_template_keeps_its_own_braces_and_those_of_a_value():
    sentence = str(NoCall("{slow}", "db"))
    assert sentence.startswith("The fault {slow} met no call to db while")
    assert "put {request_id} in the inputs" in sentence


def test_a_full_disk_is_named_and_not_blamed_on_the_target():
    assert str(DiskFailed(2.0, errno.ENOSPC, "", folder="/elsewhere")) == (
        "The disk that holds /elsewhere was full (No space left on device) at 2s, so the run was "
        "stopped. This is not the target's fault."
    )


def test_the_advice_for_a_bypassed_simulator_names_its_variables():
    reason = SimulatorBypassed("llm", (Contact("127.0.0.9", 8099, "allowed"),), ("LLM_URL",))
    assert "give its name as llm's `env`, which now sets LLM_URL." in str(reason)


class AcmeBroke(Reason, frozen=True):
    template = "Acme broke."


class AcmeIdle(Untested, frozen=True):
    def sentence(self):
        return f"{self.fault} met nothing."


def test_a_kind_from_a_users_package_can_be_read_without_that_package(tmp_path):
    problems = (AcmeBroke(node="node-1", log="acme.log"), AcmeIdle("jitter"))
    Manifest(plan=Outline("run", 0, 1, ()), problems=problems).save(tmp_path)
    assert "acme_" not in (tmp_path / "run.json").read_text()
    broke, idle = Manifest.load(tmp_path).problems
    assert [str(broke), str(idle)] == [str(problem) for problem in problems]
    assert (isinstance(broke, Untested), isinstance(idle, Untested)) == (False, True)
    assert idle.fault == "jitter"


def test_the_stored_tags_never_change():
    stored = Path(__file__).with_name("problem-kinds.txt").read_text().split()
    assert set(stored) <= {kind.__struct_config__.tag for kind in get_args(AnyReason)}
