# Retrieval from Chroma, 15 ms away, through a cache and a pool of two connections, which serves
# 100 searches a second or so. First 200 requests want one uncached answer that is slow to come.
# Then the load goes to 10x, which is 20 a second, and to 100x, which is twice the capacity.
# The fragile variant makes a call for every miss, and waits for the pool without limit. The
# stampede reaches the database, and at 100x its queue and its latency only grow.
name: enrich-008
description: Retrieval is fast at 20 a second, sheds load past capacity, and survives a stampede.
seed: 8

target:
  pipeline: stagestorm.reference.missions.retrieval_latency:build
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

# Requests 3 to 202, which are the stampede, ask the same question.
cases: stagestorm.reference.missions.retrieval_latency:cases
metrics: {not_shed: "stagestorm.reference.missions.retrieval_latency:not_shed"}

load:
  base: 2/s
  arrivals: uniform
  phases:
    - {name: 1x, rate: 1x, duration: 1.5s}
    - {name: stampede, rate: 100x, duration: 1s}
    - {name: lull, rate: 1x, duration: 0.5s}
    - {name: 10x, rate: 10x, duration: 5s}
    - {name: 100x, rate: 100x, duration: 2.5s}
    - {name: eased, rate: 10x, duration: 1.5s}

faults:
  - {name: distance, type: latency, dependency: vectordb, delay: 15ms, start: 0s, duration: 12s}
  - {name: slow-fill, type: http_delay, dependency: vectordb, delay: 300ms, start: 1.3s, duration: 0.4s}

expect:
  - wrong == 0
  - timeout == 0
  - error == 0 during 1x
  # All of the stampede is answered, from a few calls at most.
  - goodput(tag=hot) == 100% during stampede
  - amplification < 0.03 during stampede
  # At 20 a second, with every request going to the database.
  - p50 < 50ms during 10x
  - p95 < 100ms during 10x
  - error == 0 during 10x
  - amplification > 0.9 during 10x
  # Past capacity, over a fifth of the 500 are refused quickly, and the rest are served quickly.
  - error > 100 during 100x
  - not_shed == 0
  - goodput > 30/s during 100x
  - p95 < 500ms during 100x
  # No backlog is left, and the shedding stops.
  - error_rate < 20% during eased
  - p50 < 100ms during eased
