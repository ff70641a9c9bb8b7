# Faults inside the pipeline's own process, where no proxy reaches. Its retrieve stage is a chain:
# a vector search behind a retry (`primary`), and then a keyword search.
name: stage-faults
description: A RAG pipeline retries and falls back while its own stages fail, hang and go empty.
seed: 7

target:
  pipeline: stagestorm.reference.rag:build
  actors: 2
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
  phases:
    - {name: steady, rate: 40/s, duration: 26s}

faults:
  - {name: slow-route, type: stage_delay, stage: route, delay: 200ms, share: 50%, start: 3s, duration: 2s}
  # `call` aims at any function or method. This error is the one that the retry looks for.
  - name: flaky-search
    type: stage_error
    call: stagestorm.reference.vector_store:VectorStore.search
    error: stagestorm.reference.json_api:UnavailableError
    share: 20%
    start: 6s
    duration: 2s
  # A part of a stage. The hang is inside the retry, whose timeout cuts each attempt short.
  - {name: hung-search, type: stage_hang, stage: retrieve.primary, start: 11s, duration: 3s}
  # An empty result is no error, so no fallback answers. The last guard has to catch it.
  - {name: empty-search, type: stage_empty, stage: retrieve.primary, start: 21s, duration: 2s}

expect:
  - wrong == 0
  - p95(stage=route) > 150ms during slow-route
  - error_rate < 10% during flaky-search
  - degraded_rate > 50% during hung-search
  - recovery < 4s after hung-search
  - error_rate > 50% during empty-search
