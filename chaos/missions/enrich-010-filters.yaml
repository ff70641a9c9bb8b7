# Finds articles in a real Chroma by equals, in, gt, lt, gte, a range, and and or. Every tenth
# filter is invalid. The fragile pipeline turns Chroma's refusal into an empty list, and passes on
# filters that can never match, so its caller hears "no articles" where the filter was at fault.
name: enrich-010
description: Filters on Chroma give the right sets, and an invalid one is a named error.
seed: 10

target:
  pipeline: stagestorm.reference.missions.filters:build
  args: {variant: hardened}
  actors: 1
  timeout: 5s

services:
  chroma:
    command: "chroma run --path {dir} --host 127.0.0.1 --port {port}"
    ready: /api/v2/heartbeat
    env: {ANONYMIZED_TELEMETRY: "False", RUST_LOG: warn}

dependencies:
  vectordb: {service: chroma, env: CHROMA_URL}

cases: stagestorm.reference.missions.filters:cases
metrics: {unnamed: "stagestorm.reference.missions.filters:unnamed"}

load:
  base: 5/s
  phases:
    - {name: usual, rate: 1x, duration: 2s}
    - {name: busy, rate: 10x, duration: 7s}

# Slow replies overtake each other, and each must still reach the request that asked.
faults:
  - name: db-slow
    type: latency
    dependency: vectordb
    delay: 100ms
    jitter: 80ms
    start: 4s
    duration: 2s

expect:
  - ok_rate(tag=valid) == 100%
  - error_rate(tag=valid) == 0%
  - wrong(tag=bad-operator) == 0
  - error_rate(tag=invalid) == 100%
  - unnamed == 0
