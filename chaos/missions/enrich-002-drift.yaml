# Asks questions of four indexes in a real Chroma. At the onset, one gets a new embedder for its
# queries, one falls out of step with its documents, and half of one is embedded with another model.
# The fragile pipeline compares only the vectors' size, and so serves the wrong neighbours.
name: enrich-002
description: A drifted index is noticed, named, and not answered from.
seed: 2

target:
  pipeline: stagestorm.reference.missions.drift:build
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

cases: stagestorm.reference.missions.drift:cases

# Cases start the drift and the repair, 0.8 s into those phases, so the number of requests in each
# phase must stay as it is. The rest of the phase leaves time for a write to a slow disk.
load:
  base: 40/s
  arrivals: uniform
  phases:
    - {name: healthy, rate: 1x, duration: 1s}
    - {name: onset, rate: 1x, duration: 3.5s}
    - {name: drifted, rate: 1x, duration: 2s}
    - {name: repair, rate: 1x, duration: 3.5s}
    - {name: repaired, rate: 1x, duration: 2s}

expect:
  - error_rate == 0%
  # An index is audited every 0.3 s, and until then its wrong answers are not flagged. Each is asked
  # ten questions a second, so this allows a second of them. No other phase may have any.
  - wrong(tag=new-embedder) <= 10 during onset
  - wrong(tag=desynced) <= 10 during onset
  - wrong(tag=half-embedded) <= 10 during onset
  - wrong(tag=new-embedder) == 0 during drifted
  - wrong(tag=desynced) == 0 during drifted
  - wrong(tag=half-embedded) == 0 during drifted
  # The three are flagged, each with its own cause, and answered by keyword...
  - degraded == 60 during drifted
  # ...and there is no alarm without drift.
  - degraded(tag=steady) == 0
  - degraded == 0 during healthy
  - degraded == 0 during repaired
  - degraded_rate <= 75% during onset
  - degraded_rate <= 75% during repair
