# Fails, by a defect of Stageflow 1.2.0. Its default interceptors, once shared between runs, have a
# circuit breaker that skips a failing stage and reports it as OK with no data. So while `fetch` is
# down, some callers are told that nothing was found.
#
# It passes without that breaker:
#   --set target.interceptors=stagestorm.reference.missions.stageflow_defects:without_breaker
name: stageflow-breaker-false-ok
description: Stageflow's open breaker reports a stage that it skipped as OK. Fails.

target:
  pipeline: stagestorm.reference.missions.stageflow_defects:build
  interceptors: stageflow.advanced:get_default_interceptors
  actors: 1
  timeout: 5s

cases:
  - {input: "order {request_id}", expect: {answer.text: "Found the record for order {request_id}"}}

load:
  arrivals: uniform
  phases:
    - {name: steady, rate: 100/s, duration: 4s}

faults:
  - {name: fetch-down, type: stage_error, stage: fetch, start: 2s, duration: 1.5s}

# Errors are the right outcome while it is down.
expect:
  - wrong == 0
