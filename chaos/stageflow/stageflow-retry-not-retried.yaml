# Fails, by a defect of Stageflow 1.2.0. A stage that returns `StageOutput.retry()` is not run
# again. The run goes on without its data, and returns as if all were well.
#
# It passes with `--set target.args.variant=hardened`, which wraps the stage in a `RetryStage`.
name: stageflow-retry-not-retried
description: Stageflow never retries a stage that returns retry(). Fails.

target:
  pipeline: stagestorm.reference.missions.stageflow_defects:retrying
  args: {variant: fragile}
  actors: 1
  timeout: 5s

cases:
  - {input: "order {request_id}", expect: {answer.text: "Found the record for order {request_id}"}}

load:
  arrivals: uniform
  phases:
    - {name: steady, rate: 100/s, duration: 4s}

faults:
  - {name: busy, type: stage_error, stage: fetch, error: retry(), share: 20%, start: 2s, duration: 2s}

expect:
  - error == 0 during busy
