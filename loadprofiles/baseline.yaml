description: The usual load, held long enough for a P99.
base: 5/s
phases:
  - {name: warmup, rate: 1x, duration: 10s, warmup: true}
  - {name: baseline, rate: 1x, duration: 60s}
