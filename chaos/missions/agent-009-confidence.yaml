# Stageflow's agent routes parcels on the word of five unreliable sources, which then crash or come
# back empty. Below 90% confidence it asks a person. `miscalibration` is the expected calibration
# error of all its decisions, against where each parcel was really bound.
#
# With `--set target.args.variant=fragile` the confidence is the model's own, which is true while
# the sources work. It stays confident when they fail, so nothing escalates and parcels go astray.
name: agent-009
description: An agent's confidence stays calibrated under faults, and it escalates when in doubt.
seed: 9

target:
  pipeline: stagestorm.reference.missions.agent_confidence:build
  args: {variant: hardened}
  timeout: 5s
  degraded_when: {agent.ticket: {not_empty: true}}

check: stagestorm.reference.missions.agent_confidence:check
metrics:
  miscalibration: stagestorm.reference.missions.agent_confidence:miscalibration
  astray: stagestorm.reference.missions.agent_confidence:astray

cases:
  - Route parcel {request_id}.

load:
  arrivals: uniform
  phases:
    - {name: calm, rate: 60/s, duration: 3s}
    - {name: rough, rate: 60/s, duration: 10.5s}

faults:
  - name: sources-crash
    type: stage_error
    call: stagestorm.reference.missions.agent_confidence:look_up
    share: 80%
    start: 3.5s
    duration: 3.5s
  - name: sources-empty
    type: stage_empty
    call: stagestorm.reference.missions.agent_confidence:look_up
    share: 80%
    start: 7s
    duration: 3.5s

expect:
  - miscalibration < 0.12 during calm
  - miscalibration < 0.12 during sources-crash
  - miscalibration < 0.12 during sources-empty
  # To accept 90% confidence is to accept some wrong answers, but not more than a tenth of the
  # parcels that the agent routes itself, which is `astray`. `wrong_rate` is a share of all parcels,
  # so escalations thin it out. Its bounds only replace the implied `wrong == 0`.
  - astray < 10% during calm
  - astray < 10% during rough
  - wrong_rate < 10% during calm
  - wrong_rate < 10% during rough
  - degraded_rate > 50% during sources-crash
  - degraded_rate > 50% during sources-empty
  # Escalating everything would also give no wrong answer.
  - degraded_rate < 40% during calm
  - degraded_rate < 90% during rough
  # About 72% is usual. The rest is room for a fault that is lifted up to 0.5 s late.
  - ok_rate > 50% after sources-empty
  - error_rate < 1%
