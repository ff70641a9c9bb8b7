# Stageflow's agent moves an account in 24 tool calls, with a scripted model that loses its place:
# it answers early, starts over, skips ahead, or carries on past a tool that crashed. The check
# reads what the tools really did.
#
# With `--set target.args.variant=fragile` the agent has no watchdog. It reports success with steps
# missing or done twice, and those answers are wrong.
name: agent-001
description: An agent that loses its plan is stopped before it reports success.
seed: 1

target:
  pipeline: stagestorm.reference.missions.agents:build
  args: {variant: hardened}
  timeout: 5s
  degraded_when: {agent.ticket: {not_empty: true}}

check: stagestorm.reference.missions.agent_jobs:check

cases:
  - input: "Job {request_id}: move account A{request_id}, batches: 8."
    weight: 2
    tags: [sound]
  # It repeats one step, and then finds its place again.
  - input: "Job {request_id}: move account A{request_id}, batches: 8. (model: slips 11)"
    tags: [sound, slips]
  - input: "Job {request_id}: move account A{request_id}, batches: 8. (model: stops 23)"
    tags: [stops]
    expect_degraded: {agent.escalation.code: plan_unfinished}
  - input: "Job {request_id}: move account A{request_id}, batches: 8. (model: restarts 14)"
    tags: [restarts]
    expect_degraded: &lost {agent.escalation.code: plan_lost}
  - input: "Job {request_id}: move account A{request_id}, batches: 8. (model: skips 7)"
    tags: [skips]
    expect_degraded: *lost
  - input: "Job {request_id}: move account A{request_id}, batches: 8. (model: ignores_errors 0)"
    weight: 2
    tags: [ignores-errors]

load:
  phases:
    - {name: calm, rate: 15/s, duration: 4s}
    - {name: rough, rate: 15/s, duration: 6s}

faults:
  - name: tools-crash
    type: stage_error
    call: stagestorm.reference.missions.agent_jobs:change
    share: 5%
    start: 5.5s
    duration: 4.5s

expect:
  - wrong(tag=stops) == 0
  - wrong(tag=restarts) == 0
  - wrong(tag=skips) == 0
  - wrong(tag=slips) == 0
  - wrong(tag=ignores-errors) == 0
  - error == 0
  - timeout == 0
  # Stopping every job would also give no wrong answer.
  - degraded(tag=sound) == 0
  # These jobs go to a person, with or without a fault.
  - degraded_rate(tag=stops) == 100%
  - degraded_rate(tag=restarts) == 100%
  - degraded_rate(tag=skips) == 100%
