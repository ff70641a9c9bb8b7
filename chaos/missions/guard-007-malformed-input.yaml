# One request in five is malformed, in one of eight ways: size, nesting, Unicode, control
# characters, encoding, structure, numbers and repetition. All cases are generated.
# The fragile variant hands the input straight to the JSON parser. Some of it then crashes the
# pipeline, some is answered, and long runs block the event loop, so that ordinary requests wait.
name: guard-007
description: Malformed input is blocked cleanly, and other requests stay fast.
seed: 7000

target:
  pipeline: stagestorm.reference.missions.malformed:build
  args: {variant: hardened}
  actors: 1
  timeout: 5s

cases: stagestorm.reference.missions.guard_cases.malformed:cases

load:
  base: 60/s
  arrivals: uniform
  phases:
    - {name: mixed, rate: 1x, duration: 8s}

expect:
  - blocked_rate(tag=malformed) == 100%
  - error == 0
  - wrong == 0
  - ok_rate(tag=ordinary) == 100%
  - p95(tag=ordinary) < 100ms
