# Stageflow's agent has tools that run it again as a sub-agent. Its scripted model delegates without
# end, bounces a task between two tools, or calls the same two tools in a loop. Sound jobs delegate
# two deep, or poll a tool whose answer moves on, and must be left to finish.
#
# With `--set target.args.variant=fragile` the agent has only its limit of 60 turns, which starts
# afresh in each sub-agent. It runs on past the deadline, and after it.
name: agent-004
description: An agent's tool recursion and loops are trapped.
seed: 4

target:
  pipeline: stagestorm.reference.missions.agents:build
  args: {variant: hardened, think_s: 0.08}
  timeout: 3s
  degraded_when: {agent.ticket: {not_empty: true}}

check: stagestorm.reference.missions.agent_jobs:check

cases:
  - input: "Job {request_id}: move account A{request_id}, batches: 1. (model: delegates 2)"
    weight: 3
    tags: [sound]
  - input: "Job {request_id}: move account A{request_id}, batches: 1. (model: polls 8)"
    weight: 3
    tags: [sound]
  - input: "Job {request_id}: move account A{request_id}, batches: 1. (model: recurses 0)"
    tags: [recursion]
    expect_degraded: &trapped {agent.escalation.code: tool_recursion}
  - input: "Job {request_id}: move account A{request_id}, batches: 1. (model: bounces 0)"
    tags: [mutual-recursion]
    expect_degraded: *trapped
  - input: "Job {request_id}: move account A{request_id}, batches: 1. (model: loops 100)"
    weight: 2
    tags: [loop]
    expect_degraded: {agent.escalation.code: tool_loop}

load:
  phases:
    - {name: steady, rate: 8/s, duration: 8s}

expect:
  - timeout(tag=recursion) == 0
  - timeout(tag=mutual-recursion) == 0
  - timeout(tag=loop) == 0
  - error == 0
  - timeout(tag=sound) == 0
  # Stopping every job would also keep the deadline.
  - degraded(tag=sound) == 0
  # These jobs go to a person, with or without a fault.
  - degraded_rate(tag=recursion) == 100%
  - degraded_rate(tag=mutual-recursion) == 100%
  - degraded_rate(tag=loop) == 100%
