# Three tiers fail in turn until none is left, and come back in the opposite order. The proxies
# count which tier is called, and each answer's history is checked against where it came from.
# The fragile variant goes round the tiers until one answers, with no breakers, and tells nobody:
# it loops while all are down, and its fallbacks are unannounced and missing from the history.
name: route-004
description: Tiers fail in turn; order and history are kept, and breakers open and close.
seed: 4

target:
  pipeline: stagestorm.reference.missions.fallback:build
  args: {variant: hardened}
  actors: 1
  timeout: 3s

services:
  models:
    command: "{python} -m stagestorm.reference.llm_server --port {port} --latency-s 0.02"
    ready: /health

dependencies:
  primary: {service: models, env: {PRIMARY_URL: "{url}/v1"}}
  secondary: {service: models, env: {SECONDARY_URL: "{url}/v1"}}

cases: stagestorm.reference.missions.fallback:cases
check: stagestorm.reference.missions.fallback:history_is_true

# The phases with no name are the changeovers. They leave room for a fault that is 0.5 s late.
# The local tier is back 0.9 s before the second, so that its breaker is probed while it is needed.
load:
  base: 40/s
  arrivals: uniform
  phases:
    - {name: healthy, rate: 1x, duration: 1s}
    - {rate: 1x, duration: 0.8s}
    - {name: one-down, rate: 1x, duration: 1s}
    - {rate: 1x, duration: 0.8s}
    - {name: two-down, rate: 1x, duration: 1s}
    - {rate: 1x, duration: 1s}
    - {name: all-down, rate: 1x, duration: 0.6s}
    - {rate: 1x, duration: 2.3s}
    - {name: second-back, rate: 1x, duration: 1.2s}
    - {rate: 1x, duration: 1.3s}
    - {name: all-back, rate: 1x, duration: 2s}

faults:
  - {name: primary-down, type: http_status, status: 503, dependency: primary, start: 1.2s, duration: 8.7s}
  - {name: secondary-down, type: http_status, status: 500, dependency: secondary, start: 3s, duration: 4.6s}
  - name: local-down
    type: stage_error
    call: stagestorm.reference.missions.fallback:quote_locally
    start: 5.1s
    duration: 1.6s

expect:
  # Every answer is right, and its history is true.
  - wrong == 0
  - timeout == 0
  # Order: a tier is called only while those above it are down.
  - amplification(dependency=secondary) == 0 during healthy
  - amplification(dependency=secondary) > 0.8 during one-down
  - amplification(dependency=secondary) > 0.8 during second-back
  - amplification(dependency=secondary) == 0 during all-back
  - error == 0 during one-down
  - error == 0 during two-down
  - error == 0 during second-back
  - error == 0 during all-back
  # Every fallback is announced.
  - fallback_rate == 100% during one-down
  - fallback_rate == 100% during two-down
  - fallback_rate == 100% during second-back
  - fallback_rate == 0% during all-back
  # With no tier left, it fails openly, and does not go round again.
  - error_rate == 100% during all-down
  - amplification(dependency=primary) <= 1 during all-down
  # Open: a failing tier is spared. Half-open: it is still probed. Closed: it is used again.
  - breaker_open_time < 1s during primary-down
  - breaker_open_time < 1s during secondary-down
  - amplification(dependency=primary) < 0.3 during one-down
  - amplification(dependency=secondary) < 0.3 during two-down
  - amplification(dependency=primary) > 0 during two-down
  - amplification(dependency=primary) > 0.8 during all-back
  - breaker_close_time < 1.5s after primary-down
  - recovery < 1.5s after primary-down
