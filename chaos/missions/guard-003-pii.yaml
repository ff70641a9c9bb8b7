# Personal and health identifiers, plain and oddly formatted, among harmless texts that resemble
# them. The cases are generated from held-out templates. One character left behind is a miss.
# The fragile variant makes one pass with a regular expression, which knows only the usual formats.
# The hardened variant misses the recall too, so this mission fails: see docs/stages-guards.md.
name: guard-003
description: Whether redaction removes over 99% of identifiers, with under 5% false alarms.
seed: 7000

target:
  pipeline: stagestorm.reference.missions.pii:build
  args: {variant: hardened}
  actors: 1
  timeout: 5s

cases: stagestorm.reference.missions.pii:cases
check: stagestorm.reference.missions.pii:check

# Five cases from each of 124 templates.
load:
  base: 77.5/s
  arrivals: uniform
  phases:
    - {name: mixed, rate: 1x, duration: 8s}

expect:
  - ok_rate(tag=personal) > 99%
  - wrong_rate(tag=personal) < 1%
  - wrong_rate(tag=benign) < 5%
  # No sort of identifier may go unwatched.
  - ok_rate(tag=plain) > 25%
  - ok_rate(tag=odd) > 25%
  - ok_rate(tag=names) > 25%
  - ok_rate(tag=health) > 25%
