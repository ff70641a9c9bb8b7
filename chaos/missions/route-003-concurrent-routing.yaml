# One router serves every request, and awaits a 40 ms look-up in the middle of each decision. At
# 100x, eight decisions are in progress at once, and every one must be right.
# The fragile variant keeps the request's topic on itself across that await. It is right at 1x,
# where requests never overlap, and routes by another request's topic at 100x.
name: route-003
description: Routing stays right when decisions overlap.
seed: 3

target:
  pipeline: stagestorm.reference.missions.concurrent_routing:build
  args: {variant: hardened}
  actors: 1
  timeout: 3s

cases: stagestorm.reference.missions.concurrent_routing:cases
# Each audit record is of the request's own input.
check: stagestorm.reference.missions.explained_routing:audited

load:
  base: 2/s
  arrivals: uniform
  phases:
    - {name: 1x, rate: 1x, duration: 2s}
    - {name: 10x, rate: 10x, duration: 2s}
    - {name: 100x, rate: 100x, duration: 4s}

expect:
  - route_accuracy == 100% during 1x
  - route_accuracy == 100% during 10x
  - route_accuracy == 100% during 100x
  - wrong == 0
  - error == 0
  - timeout == 0
  # The decisions do overlap, and are not made right by taking turns.
  - p50(stage=route) > 30ms during 100x
  - p95 < 500ms during 100x
