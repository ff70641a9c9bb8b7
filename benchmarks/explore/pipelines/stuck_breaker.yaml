target:
  pipeline: stuck_breaker.py:build
  args: {flawed: true}
  interceptors: desk.py:INTERCEPTORS
  actors: 1
  timeout: 1s
cases: cases.yaml
load:
  base: 20/s
  phases:
    - {name: usual, rate: 1x, duration: 3s}
    - {name: peak, rate: 10x, duration: 3s}
