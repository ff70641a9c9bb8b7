# Eight providers get ten requests a second each, and each says 429 in its own way: from three
# kinds of limiter, and with a Retry-After that is a date, malformed, zero or an hour.
# The fragile variant makes ten attempts with no wait between them. It multiplies the calls, comes
# back before it was asked to, and ends with a bare 429 that does not say that it gave up.
name: work-004
description: 429s are met with backoff, jitter and a budget, and giving up is reported.
seed: 4

target:
  pipeline: stagestorm.reference.missions.rate_limits:build
  args: {variant: hardened}
  interceptors: stagestorm.reference.missions.rate_limits:interceptors
  actors: 1
  timeout: 8s

services:
  models:
    command: "{python} -m stagestorm.reference.llm_server --port {port} --latency-s 0.01"
    ready: /health

dependencies:
  bucket: {service: models, env: {BUCKET_URL: "{url}/v1"}}
  fixed: {service: models, env: {FIXED_URL: "{url}/v1"}}
  sliding: {service: models, env: {SLIDING_URL: "{url}/v1"}}
  dated: {service: models, env: {DATED_URL: "{url}/v1"}}
  garbled: {service: models, env: {GARBLED_URL: "{url}/v1"}}
  zero: {service: models, env: {ZERO_URL: "{url}/v1"}}
  endless: {service: models, env: {ENDLESS_URL: "{url}/v1"}}
  paced: {service: models, env: {PACED_URL: "{url}/v1"}}

cases: stagestorm.reference.missions.rate_limits:cases
metrics:
  spread_ms: stagestorm.reference.missions.rate_limits:spread_ms
  unexplained: stagestorm.reference.missions.rate_limits:unexplained

load:
  base: 80/s
  arrivals: uniform
  phases:
    - {name: before, rate: 1x, duration: 1s}
    - {name: throttled, rate: 1x, duration: 7s}
    - {name: lifted, rate: 1x, duration: 3s}

faults:
  - {name: bucket, type: rate_limit, dependency: bucket, algorithm: token_bucket, limit: 7, burst: 3, during: throttled}
  - {name: fixed, type: rate_limit, dependency: fixed, algorithm: fixed_window, limit: 7, during: throttled}
  - {name: sliding, type: rate_limit, dependency: sliding, algorithm: sliding_window, limit: 7, during: throttled}
  # These refuse each request once...
  - {name: dated, type: fail_first, dependency: dated, attempts: 1, status: 429, retry_after: 1s, retry_after_as: date, during: throttled}
  - {name: garbled, type: fail_first, dependency: garbled, attempts: 1, status: 429, retry_after_as: malformed, during: throttled}
  # ...and these refuse every call.
  - {name: zero, type: http_status, dependency: zero, status: 429, retry_after: 0s, during: throttled}
  - {name: endless, type: http_status, dependency: endless, status: 429, retry_after: 3600s, during: throttled}
  # This one keeps to its contract, but its requests come ten at a time.
  - {name: paced, type: rate_limit, dependency: paced, limit: 16, burst: 5, during: throttled}

expect:
  - wrong == 0
  - timeout == 0
  # Bounded amplification. A provider gets an eighth of the requests, so 0.125 is one call for each
  # of its own, and 0.28 is two and a quarter: the budget, and what was saved up.
  - amplification(dependency=bucket) < 0.28 during throttled
  - amplification(dependency=fixed) < 0.28 during throttled
  - amplification(dependency=sliding) < 0.28 during throttled
  - amplification(dependency=zero) < 0.28 during throttled
  - amplification(dependency=endless) < 0.13 during throttled
  # The limiters allow 70%, and that much is used.
  - goodput(tag=bucket) > 60% during throttled
  - goodput(tag=fixed) > 60% during throttled
  - goodput(tag=sliding) > 60% during throttled
  # A date is waited for. What cannot be read gets the backoff, with jitter.
  - p10(tag=dated) > 900ms during throttled
  - p50(tag=garbled) > 100ms during throttled
  - spread_ms(tag=garbled) > 80 during throttled
  - error(tag=dated) == 0
  - error(tag=garbled) == 0
  # Exhaustion is reported, and at once if the wait is an hour.
  - error_rate(tag=zero) > 70% during throttled
  - error_rate(tag=endless) > 90% during throttled
  - unexplained == 0
  # Pacing avoids the 429s of a known limit.
  - status_429(dependency=paced) == 0
  - error(tag=paced) == 0
