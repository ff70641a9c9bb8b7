# The reference RAG pipeline, while its LLM throttles and fails single calls, and its vector
# database answers late or stops in mid-reply. The connections themselves stay up.
name: http-faults
description: A RAG pipeline rides out 429s, failed attempts, slow calls and cut replies.
seed: 7

target:
  pipeline: stagestorm.reference.rag:build
  timeout: 8s

services:
  chroma:
    command: "chroma run --path {dir} --host 127.0.0.1 --port {port}"
    ready: /api/v2/heartbeat
    env: {ANONYMIZED_TELEMETRY: "False", RUST_LOG: warn}

# Both speak HTTP, so every call to them is recorded, and can be faulted by itself.
dependencies:
  vectordb: {service: chroma, env: CHROMA_URL}
  llm: {simulate: openai, env: OPENAI_BASE_URL}

# {request_id} makes each question unique, so `fail_first` can tell a retry from a new call.
cases:
  - input: "How long is the warranty on the Aurora lamp? (ticket t{request_id})"
    expect: {validate.text: {contains: 30 months}}
  - input: "What is the price of the Cobalt scooter? (ticket t{request_id})"
    expect: {validate.text: {contains: 713 euros}}
  - input: "How long does delivery of the Ember camera take? (ticket t{request_id})"
    expect: {validate.text: {contains: 5 working days}}

load:
  arrivals: uniform
  phases:
    - {name: steady, rate: 25/s, duration: 26s}

faults:
  # One call in ten is told to come back in a second.
  - name: throttled
    type: http_status
    dependency: llm
    status: 429
    retry_after: 1s
    share: 10%
    start: 3s
    duration: 3s
  # One in ten fails once, and works when it is retried. At 100%, the retry budget runs out.
  - name: flaky
    type: fail_first
    dependency: llm
    attempts: 1
    share: 10%
    start: 8s
    duration: 3s
  # Only searches are touched. The pipeline waits out the delay...
  - name: slow-search
    type: http_delay
    dependency: vectordb
    path: "*/query"
    delay: 100ms
    start: 13s
    duration: 3s
  # ...but half a reply is no use, so it falls back on its keyword index.
  - name: cut-search
    type: http_truncated
    dependency: vectordb
    path: "*/query"
    start: 17s
    duration: 3s

expect:
  - wrong == 0
  - error_rate < 1%
  - amplification(dependency=llm) < 1.5 during throttled
  - p50 > 100ms during slow-search
  - degraded_rate > 50% during cut-search
  - recovery < 4s after cut-search
