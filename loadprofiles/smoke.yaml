description: A quick look at whether it works at all.
base: 5/s
phases:
  - {name: smoke, rate: 1x, duration: 10s}
