"""All identifiers here are invented, or from ranges kept for examples."""

import asyncio
import json
import sys
from types import SimpleNamespace

import pytest
from stageflow.testing import create_test_stage_context

from stagestorm.stages import LlmPass, NerPass, RedactionStage


def redact(text, **options):
    ctx = create_test_stage_context(input_text=text)
    return asyncio.run(RedactionStage(**options).execute(ctx))


def replying(reply, prompts=None):
    async def complete(prompt):
        if prompts is not None:
            prompts.append(prompt)
        return reply

    return LlmPass(complete)


@pytest.mark.parametrize(
    ("text", "redacted"),
    [
        ("Call 202 555 0147.", "Call [PHONE]."),
        ("Café ﬁne: 666\u200b-12-345\uff16\u0301, ½ done", "Café ﬁne: [SSN], ½ done"),
        ("a  b\tquill%40example.com  c", "a  b\t[EMAIL]  c"),
        ("It is two oh two five five five oh one four seven, bye", "It is [PHONE], bye"),
        ("Pay GB82 WEST 1234 5698 7654 32 or else", "Pay [ACCOUNT] or else"),
        ("4111 1111 1111 1111 paid", "[CARD] paid"),
        ("Dr. Núñez saw MRN 00012345", "Dr. [NAME] saw MRN [MEDICAL_ID]"),
        ("Wanjiru Oyelaran paid. Wanjiru left.", "[NAME] paid. [NAME] left."),
        ("SSN: 666 dash 12 dash 3456", "SSN: [SSN]"),
        ("Patient Safety Week has 12000 members", "Patient Safety Week has 12000 members"),
        ("", ""),
    ],
)
def test_only_the_identifier_changes(text, redacted):
    assert redact(text).data["text"] == redacted


def test_kinds_are_counted_and_can_be_kept():
    assert redact("a@example.com, b@example.com at 192.0.2.1", keep=["IP"]).data == {
        "text": "[EMAIL], [EMAIL] at 192.0.2.1",
        "counts": {"EMAIL": 2},
    }


def test_nothing_is_lost_between_windows():
    assert redact("Call 202 555 0147 now. " * 600).data["text"] == "Call [PHONE] now. " * 600


def test_a_long_text_lets_other_work_run():
    async def turns_taken():
        task, turns = asyncio.create_task(RedactionStage().redact("lamp " * 8000)), 0
        while not task.done():
            turns += 1
            await asyncio.sleep(0)
        return turns

    assert asyncio.run(turns_taken()) >= 9


def test_the_ner_pass_redacts_the_labels_asked_for():
    def tag(text):
        assert text == "Oksana, Lviv, Lamp, ************"
        entities = [("PER", 0, 6, 0.9), ("LOC", 8, 12, 0.9), ("PER", 14, 18, 0.2)]
        return [{"entity_group": g, "start": s, "end": e, "score": p} for g, s, e, p in entities]

    output = redact("Oksana, Lviv, Lamp, 202-555-0147", passes=[NerPass(tag)])
    assert output.data["text"] == "[NAME], Lviv, Lamp, [PHONE]"
    tag.model = SimpleNamespace(config=SimpleNamespace(id2label={0: "O", 1: "B-PERSON"}))
    with pytest.raises(ValueError, match="PERSON"):
        NerPass(tag)


def test_the_ner_pass_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match="`ner` extra"):
        NerPass()


def test_the_llm_pass_sees_only_what_is_left_and_only_points():
    listed = json.dumps([{"text": "ola", "kind": "NAME"}, {"text": "Zed", "kind": "ZED"}])
    passes = [replying(f"```json\n{listed}\n```", prompts := [])]
    output = redact("Ola, cola, ola, Zed, 202-555-0147", passes=passes)
    assert output.data["text"] == "[NAME], cola, [NAME], [ID], [PHONE]"
    assert prompts[0].endswith('"Ola, cola, ola, Zed, ************"')


async def crashing(text):
    raise OSError(text)


async def hanging(_):
    await asyncio.Event().wait()


async def misplaced(text):
    return [(0, len(text) + 1, "NAME")]


@pytest.mark.parametrize(
    "broken",
    [
        crashing,
        hanging,
        misplaced,
        *map(replying, ["", "Sorry.", '["Oksana"]', '[{"text": "Olga", "kind": "NAME"}]']),
    ],
)
def test_a_broken_pass_fails_the_stage_and_leaks_nothing(broken):
    output = redact("Oksana", passes=[broken], timeout_s=0.01)
    assert (output.status, output.data["code"]) == ("fail", "redaction_failed")
    assert "Oksana" not in repr(output)
