# The faults that are done to processes, one after another, on a RAG pipeline with two actors.
name: process-faults
description: A RAG pipeline rides out starved, frozen and killed actors, and a killed database.
seed: 7

target:
  pipeline: stagestorm.reference.rag:build
  args: {variant: hardened}
  actors: 2
  timeout: 5s
  # An actor that passes this is ended and replaced, as a container would be.
  memory_limit: 1GB

services:
  chroma:
    command: "chroma run --path {dir} --host 127.0.0.1 --port {port}"
    ready: /api/v2/heartbeat
    env: {ANONYMIZED_TELEMETRY: "False", RUST_LOG: warn}

dependencies:
  vectordb: {service: chroma, env: CHROMA_URL}
  llm: {simulate: openai, env: OPENAI_BASE_URL}

cases:
  - input: How long is the warranty on the Aurora lamp?
    expect: {route.route: returns, validate.text: {contains: 30 months}}
  - input: What is the price of the Cobalt scooter?
    expect: {route.route: billing, validate.text: {contains: 713 euros}}
  - input: How long does delivery of the Ember camera take?
    expect: {route.route: shipping, validate.text: {contains: 5 working days}}
  - input: How do I reset the Dune camera?
    expect: {route.route: technical, validate.text: {contains: 28 seconds}}

load:
  arrivals: uniform
  phases:
    - {name: steady, rate: 40/s, duration: 28s}
    - {name: settled, rate: 40/s, duration: 8s}

faults:
  - {name: starved, type: cpu_pressure, actor: all, share: 50%, start: 3s, duration: 3s}
  - {name: crowded, type: memory_pressure, actor: all, size: 100MB, start: 4s, duration: 3s}
  # A frozen actor is still sent its share, and answers it late.
  - {name: frozen, type: pause_actor, actor: 1, start: 8s, duration: 1s}
  # A dead one loses what it had in flight. The other takes all the load until it is replaced.
  - {name: crashed, type: kill_actor, actor: 0, start: 11s, duration: 1s}
  # Chroma starts again on the same port and the same data.
  - {name: db-killed, type: kill_service, service: chroma, start: 20s, duration: 2s}

expect:
  - wrong == 0
  - error_rate < 2%
  - p95 < 2s during starved
  - timeout == 0 during frozen
  # While the database is dead, answers come from the fallback...
  - degraded_rate > 50% during db-killed
  # ...and once it is back, they come from the database again.
  - degraded_rate < 50% during settled
