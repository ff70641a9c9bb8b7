description: Half an hour at 10x, for leaks and slow decay. Compare early with late.
base: 5/s
phases:
  - {name: warmup, rate: 1x, to: 10x, duration: 1m, warmup: true}
  - {name: early, rate: 10x, duration: 5m}
  - {name: middle, rate: 10x, duration: 19m}
  - {name: late, rate: 10x, duration: 5m}
