# A service goes silent for 3 s. With a retry budget, the pipeline is back at once. Without one,
# its retries keep the service's queue longer than their own timeout, and it never comes back.
# `retry-storm` and `retry-storm-fragile` are one plan, run on two variants of the pipeline.
name: retry-storm-fragile
description: Retries with no budget turn a 3 s blip into a lasting outage. It is meant to fail.
seed: 7

target:
  pipeline: stagestorm.reference.catalogue:build
  args: {variant: fragile}
  actors: 1
  timeout: 5s

# It serves 60 calls a second, and queues the rest.
services:
  catalogue:
    command: "{python} -m stagestorm.reference.queue_server --port {port}"
    ready: /health

dependencies:
  catalogue: {service: catalogue, env: CATALOGUE_URL}

cases:
  - input: lamp {request_id}
    expect: {stock.text: {contains: in stock}}

load:
  arrivals: uniform
  phases:
    - {name: steady, rate: 35/s, duration: 22s}

faults:
  - {name: blip, type: timeout, dependency: catalogue, start: 6s, duration: 3s}

expect:
  - recovery < 4s after blip
  - goodput > 80% after blip
  - amplification < 1.5 after blip
