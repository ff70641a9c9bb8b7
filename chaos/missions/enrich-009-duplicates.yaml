# Cuts documents into overlapping chunks and drops those that repeat, exactly or nearly. Each
# document is generated with known counts. The fragile pipeline miscounts the overlap and so loses
# the last chunk, and compares each chunk only with the one before it, so duplicates stay.
name: enrich-009
description: Overlaps and duplicates are counted exactly, at 100 documents a second.
seed: 9

target:
  pipeline: stagestorm.reference.missions.duplicates:build
  args: {variant: hardened}
  actors: 1
  timeout: 5s

cases: stagestorm.reference.missions.duplicates:cases
check: stagestorm.reference.missions.duplicates:check

load:
  base: 10/s
  arrivals: uniform
  phases:
    - {name: usual, rate: 1x, duration: 2s}
    - {name: peak, rate: 10x, duration: 8s}

expect:
  - wrong(tag=overlap) == 0
  - wrong(tag=exact) == 0
  - wrong(tag=fuzzy) == 0
  # Pages that share half their words are no duplicates.
  - wrong(tag=distinct) == 0
  - ok_rate == 100%
  - p95 < 50ms during peak
