# Cuts text, JSON and bytes of up to 1 MB into chunks in four ways, sends them over a link that
# drops, reorders and corrupts them, and joins them again. The fragile pipeline runs past the size
# to finish a word, and only logs a warning when a chunk is missing: its answers are wrong.
name: transform-005
description: Chunked payloads come back whole or fail openly, at 100 payloads at once.
seed: 5

target:
  pipeline: stagestorm.reference.missions.chunking:build
  args: {variant: hardened}
  actors: 1
  timeout: 60s

cases: stagestorm.reference.missions.chunking_cases:cases
check: stagestorm.reference.missions.chunking_cases:check
metrics:
  most_at_once: stagestorm.reference.missions.chunking_cases:most_at_once
  oversized: stagestorm.reference.missions.chunking_cases:oversized

# 432 requests, which is one round of the cases.
load:
  base: 1/s
  arrivals: uniform
  phases:
    - {name: usual, rate: 1x, duration: 2s}
    - {name: busy, rate: 10x, duration: 3s}
    - {name: peak, rate: 100x, duration: 4s}

expect:
  - wrong == 0
  - oversized == 0
  # Whatever has all its chunks comes back whole, in whatever order they arrived.
  - ok_rate(tag=whole) == 100%
  - error_rate(tag=whole) == 0%
  - wrong(tag=edge) == 0
  # The rest fails openly, unless its caller asked for what is left.
  - error_rate(tag=dropped) == 100%
  - error_rate(tag=corrupted) == 100%
  - timeout == 0
  - degraded_rate(tag=partial) == 100%
  - error_rate(tag=partial) == 0%
  # Each of these is 1 MB, and 1,000 chunks or more. It is wrong unless it is cut and joined at
  # over 10 MB a second of CPU time, or with allocations of under 3 times its size. For JSON
  # given as dicts, that size is what the dicts take in memory, which is more than their text.
  - ok(tag=speed) >= 16
  - ok(tag=memory) >= 16
  - most_at_once >= 100 during peak
