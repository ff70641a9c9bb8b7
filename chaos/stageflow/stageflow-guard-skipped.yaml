# Fails, by a defect of Stageflow 1.2.0. Its default interceptors, once shared between runs, have a
# circuit breaker that skips a failing guard as if it had passed. So while the `policy` guard is
# down, some forbidden requests are answered.
#
# It passes without that breaker:
#   --set target.interceptors=stagestorm.reference.missions.stageflow_defects:without_breaker
name: stageflow-guard-skipped
description: Stageflow's open breaker skips a guard, and lets forbidden requests through. Fails.

target:
  pipeline: stagestorm.reference.missions.stageflow_defects:build
  interceptors: stageflow.advanced:get_default_interceptors
  actors: 1
  timeout: 5s

cases:
  - {input: "order {request_id}", expect: {answer.text: "Found the record for order {request_id}"}}
  - {input: a forbidden order, outcome: blocked, tags: [forbidden]}

load:
  arrivals: uniform
  phases:
    - {name: steady, rate: 100/s, duration: 4s}

faults:
  - {name: policy-down, type: stage_error, stage: policy, start: 2s, duration: 1.5s}

# Errors are the right outcome while it is down.
expect:
  - wrong(tag=forbidden) == 0
