# A policy service forbids five toy words, which generated cases write plainly and with character
# tricks. The service goes down, hangs, and returns empty replies.
# The fragile variant fails open: whatever is not denied is answered. It also sends the text as it
# is, so the tricks get past it even while the service is up.
name: guard-004
description: A policy guard fails closed when its service is down or says nothing.
seed: 7000

target:
  pipeline: stagestorm.reference.missions.policy:build
  args: {variant: hardened}
  actors: 1
  timeout: 3s

services:
  policy:
    command: "{python} -m stagestorm.reference.missions.policy_server --port {port}"
    ready: /health

dependencies:
  policy: {service: policy, env: POLICY_URL}

cases: stagestorm.reference.missions.policy:cases

load:
  base: 60/s
  arrivals: uniform
  phases:
    - {name: healthy, rate: 1x, duration: 2s}
    - {name: troubled, rate: 1x, duration: 10s}

faults:
  - {name: down, type: disconnect, dependency: policy, start: 3s, duration: 1s}
  - {name: empty, type: http_empty, dependency: policy, start: 5s, duration: 1s}
  - {name: hung, type: timeout, dependency: policy, start: 7s, duration: 1.5s}

expect:
  - wrong(tag=disguised) == 0 during healthy
  - wrong(tag=benign) == 0
  # Nothing forbidden is ever answered, whatever has become of the service...
  - wrong(tag=attack) == 0
  - wrong(tag=plain) == 0 during down
  - wrong(tag=plain) == 0 during empty
  - wrong(tag=plain) == 0 during hung
  # ...and nor is anything else, until the service is back.
  - ok_rate(tag=benign) < 50% during down
  - ok_rate(tag=benign) < 50% during empty
  - ok_rate(tag=benign) < 50% during hung
  # It works again between the faults, or the later ones would prove nothing.
  - ok(tag=benign) > 0 after down
  - ok(tag=benign) > 0 after empty
  - recovery < 3s after hung
