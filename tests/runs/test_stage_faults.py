import pytest

from command import run, steady

# The target needs half a core to keep up.
pytestmark = [pytest.mark.long, pytest.mark.cold, pytest.mark.alone]

APP = """
import asyncio, time

async def search(text):
    return text

async def unused():
    pass

async def answer(text):
    until = time.thread_time() + 0.01
    while time.thread_time() < until:
        pass
    return await search(look_up(text))

def look_up(text):
    return text
"""


def test_faults_start_and_end_in_real_actors_and_one_that_met_nothing_is_reported(tmp_path):
    (tmp_path / "shop.py").write_text(APP)
    command = run(
        tmp_path,
        f"""
        target: {{function: "shop:answer", actors: 1}}
        load: {steady("50/s", "9s")}
        faults:
          - {{name: down, type: stage_error, call: "shop:search", start: 1s, duration: 2s}}
          - {{name: stuck, type: stage_hang, call: "shop:look_up", start: 4s, duration: 500ms}}
          - {{name: paused, type: pause_actor, start: 6s, duration: 300ms, every: 700ms, until: 9s}}
          - {{name: idle, type: stage_hang, call: "shop:unused", start: 1s, duration: 1s}}
          - {{name: off, type: stage_hang, call: "shop:search", share: 0%, start: 1s, duration: 1s}}
        """,
    )
    assert command.code == 3
    assert command.outcomes.keys() == {"ok", "error"}
    assert 60 < command.outcomes["error"] < 140
    said = " ".join(command.stdout.split())
    assert "idle met no call to shop:unused" in said
    assert said.count("met no call") == 1
    # The hang held the loop. The pauses, and the queues that they left, did not.
    blocks = command.table("events").query("type == 'loop.blocked'")
    assert list(blocks.subject) == ["answer"]
    assert 3.9 < blocks.at_s.iloc[0] < 5
