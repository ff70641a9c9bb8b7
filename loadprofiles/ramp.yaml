description: A straight climb from 1x to 100x, to see where it gives way.
base: 5/s
phases:
  - {name: baseline, rate: 1x, duration: 10s}
  - {name: ramp, rate: 1x, to: 100x, duration: 50s}
