# Every TCP fault in turn, between a RAG pipeline and its vector database. Some only slow the
# database down, and the rest must send the pipeline to its fallback. No answer may be wrong.
# This needs the real Toxiproxy: see `stagestorm doctor`.
name: tcp-faults
description: A RAG pipeline stays right through every kind of network fault.
seed: 7

target:
  pipeline: stagestorm.reference.rag:build
  timeout: 5s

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
    expect: {validate.text: {contains: 30 months}}
  - input: What is the price of the Cobalt scooter?
    expect: {validate.text: {contains: 713 euros}}
  - input: How do I reset the Dune camera?
    expect: {validate.text: {contains: 28 seconds}}

load:
  arrivals: uniform
  phases:
    - {name: steady, rate: 40/s, duration: 32s}

faults:
  # The data still arrives, only late or in pieces.
  - {name: far, type: latency, dependency: vectordb, direction: both, delay: 60ms, jitter: 20ms, start: 3s, duration: 2s}
  - {name: narrow, type: bandwidth, dependency: vectordb, rate: 8KB/s, start: 5.5s, duration: 2s}
  - {name: sliced, type: slice, dependency: vectordb, size: 32B, delay: 2ms, start: 8s, duration: 2s}
  # The data does not arrive. `dropped` makes the pipeline hang up, and `lingering` delays the news.
  - {name: dropped, type: timeout, dependency: vectordb, start: 11s, duration: 2s}
  - {name: lingering, type: slow_close, dependency: vectordb, direction: requests, delay: 500ms, start: 11s, duration: 2s}
  - {name: cut-short, type: cut, dependency: vectordb, after: 100B, start: 16s, duration: 2s}
  - {name: resets, type: reset, dependency: vectordb, start: 21s, duration: 2s}
  - {name: down, type: disconnect, dependency: vectordb, start: 26s, duration: 2s}

expect:
  - wrong == 0
  - error_rate < 1%
  - p50 > 120ms during far
  - p95 < 2s
  - degraded_rate > 50% during dropped
  - degraded_rate > 50% during cut-short
  - degraded_rate > 50% during resets
  - degraded_rate > 50% during down
  - recovery < 3s after down
