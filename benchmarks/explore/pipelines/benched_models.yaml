target:
  pipeline: benched_models.py:build
  args: {flawed: true}
  interceptors: desk.py:INTERCEPTORS
  actors: 1
  timeout: 1s
dependencies:
  main: {simulate: {api: openai, latency: 5ms}, env: MAIN_URL}
  spare: {simulate: {api: openai, latency: 5ms}, env: SPARE_URL}
cases: cases.yaml
load:
  base: 20/s
  phases:
    - {name: usual, rate: 1x, duration: 3s}
    - {name: peak, rate: 10x, duration: 3s}
