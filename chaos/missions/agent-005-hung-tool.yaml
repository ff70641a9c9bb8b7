# Stageflow's agent meets a tool that hangs, a model that hangs, and a tool that hangs and swallows
# its cancellation. At each answer, the check looks at every task that the job's model and tools
# have run in, and one that is still alive makes the answer wrong.
#
# With `--set target.args.variant=fragile` the stage gives up in time, with `asyncio.wait`, but
# cancels nothing. The agent runs on, and changes the account after a person was given the job.
name: agent-005
description: A watchdog ends an agent whose tool hangs, and leaves no task behind.
seed: 5

target:
  pipeline: stagestorm.reference.missions.agents:build_timed
  args: {variant: hardened}
  timeout: 3s
  degraded_when: {agent.ticket: {not_empty: true}}

check: stagestorm.reference.missions.agent_jobs:check

cases:
  - input: "Job {request_id}: move account A{request_id}, batches: 1."
    weight: 9
    tags: [sound]
  - input: "Job {request_id}: move account A{request_id}, batches: 1. (model: locks 1)"
    tags: [stubborn]

load:
  phases:
    - {name: calm, rate: 25/s, duration: 1.5s}
    - {name: rough, rate: 25/s, duration: 11.5s}

faults:
  - name: tool-hung
    type: stage_hang
    call: stagestorm.reference.missions.agent_jobs:change
    start: 2s
    duration: 2.5s
  - name: model-hung
    type: stage_hang
    call: stagestorm.reference.missions.agent_model:think
    start: 6.5s
    duration: 3s

expect:
  - wrong(tag=sound) == 0 during tool-hung
  - wrong(tag=sound) == 0 during model-hung
  - wrong(tag=stubborn) == 0
  - error == 0
  - timeout == 0
  # Stuck jobs are handed over, and no others.
  - degraded(tag=sound) > 10 during tool-hung
  - degraded(tag=sound) > 10 during model-hung
  - degraded(tag=sound) == 0 during calm
  - degraded(tag=sound) == 0 after model-hung
  - degraded_rate(tag=stubborn) == 100%
