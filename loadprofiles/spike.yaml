description: One sudden jump to 100x, and the calm after it.
base: 5/s
phases:
  - {name: before, rate: 1x, duration: 20s}
  - {name: spike, rate: 100x, duration: 10s}
  - {name: after, rate: 1x, duration: 30s}
