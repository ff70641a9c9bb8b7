import pytest
from pydantic import ValidationError

from faults.sockets import fault
from stagestorm.faults.tcp.toxics import GATES, LATENCY, TIMEOUT, ProxyState, Setting, state_under


def switched_on(*faults):
    toxics = state_under(faults).toxics
    return [(t.type, t.stream, s.attributes, s.toxicity) for t, s in toxics.items() if s.toxicity]


def test_no_fault_is_a_plain_proxy():
    assert state_under([]) == ProxyState(enabled=True, toxics={})


@pytest.mark.parametrize(
    ("kind", "keys", "toxic", "attributes"),
    [
        ("latency", {"delay": "100us"}, "latency", {"latency": 1, "jitter": 0}),
        ("reset", {}, "reset_peer", {"timeout": 0}),
        ("bandwidth", {"rate": "1.5 MB/s"}, "bandwidth", {"rate": 1500}),
        ("bandwidth", {"rate": "64kb/s"}, "bandwidth", {"rate": 64}),
        ("slow_close", {"delay": "2s"}, "slow_close", {"delay": 2000}),
        (
            "slice",
            {"size": "8B"},
            "slicer",
            {"average_size": 8, "size_variation": 0, "delay": 1000},
        ),
        ("cut", {"after": "1KiB"}, "limit_data", {"bytes": 1024}),
        ("cut", {"after": 0}, "limit_data", {"bytes": 0}),
    ],
)
def test_each_fault_in_toxiproxys_units(kind, keys, toxic, attributes):
    assert switched_on(fault(kind, **keys)) == [(toxic, "downstream", attributes, 1)]


@pytest.mark.parametrize(
    ("direction", "streams"),
    [
        ("replies", ["downstream"]),
        ("downstream", ["downstream"]),
        ("requests", ["upstream"]),
        ("upstream", ["upstream"]),
        ("both", ["downstream", "upstream"]),
    ],
)
def test_directions(direction, streams):
    assert [toxic[1] for toxic in switched_on(fault("reset", direction=direction))] == streams


@pytest.mark.parametrize(
    ("kind", "keys", "message"),
    [
        ("slice", {"size": "0B"}, "at least 1B"),
        ("slice", {"size": "0.4B"}, "at least 1B"),
        ("slice", {"size": "4B", "variation": "4B"}, "less than `size`"),
        ("bandwidth", {"rate": "0KB/s"}, "at least 1KB/s"),
        ("bandwidth", {"rate": "10Mb/s"}, "bytes a second"),
        ("bandwidth", {"rate": "10KB"}, "bytes a second"),
        ("cut", {"after": 100}, "Write 100B"),
        ("cut", {"after": "-1B"}, "not a size"),
        ("cut", {"after": "99999GB"}, "limit"),
        ("latency", {"delay": "1s", "jitter": "9999h"}, "limit"),
        ("slow_close", {"delay": "0s"}, "more than zero"),
        ("timeout", {"direction": "sideways"}, "'replies'"),
        ("disconnect", {"share": "50%"}, "Extra inputs"),
        ("disconnect", {"direction": "both"}, "Extra inputs"),
    ],
)
def test_what_would_do_nothing_or_crash_toxiproxy_is_refused(kind, keys, message):
    with pytest.raises(ValidationError, match=message):
        fault(kind, **keys)


def test_latencies_and_timeouts_share_a_toxic():
    state = state_under(
        [
            fault("latency", delay="1.5s", jitter="10ms"),
            fault("latency", delay="200ms", jitter="5ms"),
            fault("timeout"),
            fault("timeout", share="10%"),
            fault("disconnect"),
        ]
    )
    assert not state.enabled
    gate = GATES["downstream"]
    assert list(state.toxics) == [LATENCY, LATENCY.buffer, gate, gate.buffer, TIMEOUT]
    assert state.toxics[LATENCY] == Setting({"latency": 1700, "jitter": 15})
    assert state.toxics[TIMEOUT] == Setting({"timeout": 0})


def test_a_zero_share_installs_nothing():
    faults = [fault("reset", share="0%"), fault("latency", delay="1s", share="0%")]
    assert state_under(faults, faults) == ProxyState()


def test_planned_faults_wait_switched_off_but_for_those_that_do_harm_even_so():
    planned = [
        fault("timeout"),
        fault("reset"),
        fault("cut", after="1B"),
        fault("slice", size="1B"),
    ]
    idle = state_under([], planned)
    assert [toxic.type for toxic in idle.toxics][::2] == ["slicer", "limit_data", "latency"]
    assert not any(setting.toxicity for setting in idle.toxics.values())
    assert list(state_under(planned, planned).toxics)[:6] == list(idle.toxics)


def test_a_gate_is_shut_only_while_the_end_of_its_chain_changes():
    silence, slow = planned = [fault("timeout", direction="requests"), fault("latency", delay="1s")]
    idle = state_under([], planned)
    assert idle.to_shut_for(state_under([silence], planned)) == [GATES["upstream"]]
    assert state_under([silence], planned).to_shut_for(idle) == [GATES["upstream"]]
    assert idle.to_shut_for(state_under([slow], planned)) == []


def test_a_timeout_is_started_afresh_rather_than_drawn_again():
    some, every, reset = fault("timeout", share="50%"), fault("timeout"), fault("reset")

    def removed(before, after):
        return [toxic.type for toxic in state_under(before).to_remove_for(state_under(after))]

    assert removed([some], [some, every]) == []
    assert removed([some, every], [some]) == ["timeout"]
    assert removed([some], [some, reset]) == ["timeout"]
    assert removed([some, reset], [some]) == ["reset_peer"]
