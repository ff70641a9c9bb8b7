description: 1x, then 10x, then 100x.
base: 5/s
phases:
  - {name: 1x, rate: 1x, duration: 20s}
  - {name: 10x, rate: 10x, duration: 20s}
  - {name: 100x, rate: 100x, duration: 20s}
