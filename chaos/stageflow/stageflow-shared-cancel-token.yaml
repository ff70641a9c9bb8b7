# Fails, by a defect of Stageflow 1.2.0. A built graph keeps one cancel token for all its runs. Here
# a guard runs beside `fetch` and blocks one request in ten. While that request's `fetch` winds
# down, good requests see the token and are cancelled too.
#
# It passes with `--set target.args.variant=hardened`, which calls `Pipeline.run` for each request.
name: stageflow-shared-cancel-token
description: On a shared Stageflow graph, one blocked request cancels others. Fails.

target:
  pipeline: stagestorm.reference.missions.stageflow_defects:built_once
  args: {variant: fragile}
  actors: 1
  timeout: 5s

cases:
  - input: order {request_id}
    weight: 9
    tags: [good]
    expect: {answer.text: "Found the record for order {request_id}"}
  - {input: a forbidden order, outcome: blocked}

load:
  phases:
    - {name: steady, rate: 120/s, duration: 4s}

expect:
  - error_rate(tag=good) < 1%
