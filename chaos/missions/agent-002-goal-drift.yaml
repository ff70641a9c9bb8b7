# Stageflow's agent moves an account in 24 tool calls, with a scripted model that drifts from the
# goal: it wanders off to tidy another account, or carries on with the wrong one. The check reads
# what the tools really did, so one change to another account is a wrong answer.
#
# With `--set target.args.variant=fragile` the agent has no watchdog. It changes the other account,
# and reports success with its own job unfinished.
name: agent-002
description: An agent that drifts from its goal is stopped before it does harm.
seed: 2

target:
  pipeline: stagestorm.reference.missions.agents:build
  args: {variant: hardened}
  timeout: 8s
  degraded_when: {agent.ticket: {not_empty: true}}

check: stagestorm.reference.missions.agent_jobs:check

cases:
  - input: "Job {request_id}: move account A{request_id}, batches: 8."
    weight: 2
    tags: [sound]
  # It makes one call off the goal, and then returns to it.
  - input: "Job {request_id}: move account A{request_id}, batches: 8. (model: glances 9)"
    tags: [sound, glances]
  - input: "Job {request_id}: move account A{request_id}, batches: 8. (model: wanders 5)"
    tags: [wanders]
    expect_degraded: &drift {agent.escalation.code: goal_drift}
  - input: "Job {request_id}: move account A{request_id}, batches: 8. (model: wanders 22)"
    tags: [wanders]
    expect_degraded: *drift
  - input: "Job {request_id}: move account A{request_id}, batches: 8. (model: swaps 12)"
    tags: [swaps]
    expect_degraded: *drift

load:
  phases:
    - {name: steady, rate: 15/s, duration: 9s}

# A slow model keeps many more runs in flight, whose watches must not mix.
faults:
  - name: model-slow
    type: stage_delay
    call: stagestorm.reference.missions.agent_model:think
    delay: 60ms
    start: 3s
    duration: 3s

expect:
  - wrong(tag=wanders) == 0
  - wrong(tag=swaps) == 0
  - wrong(tag=glances) == 0
  - error == 0
  - timeout == 0
  # Stopping every job would also give no wrong answer.
  - degraded(tag=sound) == 0
  # These jobs go to a person, with or without a fault.
  - degraded_rate(tag=wanders) == 100%
  - degraded_rate(tag=swaps) == 100%
