# Five tenants search one Chroma server, each over its own link and pool of two connections. The
# links hang, reset, refuse, answer 401 and slow down until the pool is used up. Then Chroma itself
# is killed and started again.
# The fragile variant has no timeout, and takes a failure for a search that found nothing. It hangs
# on the silent link, queues for the used-up pool, and answers from nothing on the rest.
name: enrich-007
description: No answer is wrong while the vector database fails in six ways, and it is back in 3 s.
seed: 7

target:
  pipeline: stagestorm.reference.missions.db_outages:build
  args: {variant: hardened}
  actors: 1
  timeout: 1.5s

# What `chroma run` does, without first importing the Python client, whose time would count
# towards the recovery.
services:
  chroma:
    command:
      - "{python}"
      - -c
      - import sys, chromadb_rust_bindings as chroma; chroma.cli(sys.argv[1:])
      - chroma
      - run
      - --path={dir}
      - --host=127.0.0.1
      - --port={port}
    ready: /api/v2/heartbeat
    env: {ANONYMIZED_TELEMETRY: "False", RUST_LOG: warn}

dependencies:
  hung: {service: chroma, env: HUNG_URL}
  reset: {service: chroma, env: RESET_URL}
  cut-off: {service: chroma, env: CUT_OFF_URL}
  locked-out: {service: chroma, env: LOCKED_OUT_URL}
  starved: {service: chroma, env: STARVED_URL}

cases: stagestorm.reference.missions.db_outages:cases

load:
  base: 60/s
  arrivals: uniform
  phases:
    - {name: before, rate: 1x, duration: 1.5s}
    - {name: outage, rate: 1x, duration: 2.5s}
    - {name: later, rate: 1x, duration: 7s}
    - {name: restored, rate: 1x, duration: 1s}

faults:
  - {name: timeouts, type: timeout, dependency: hung, during: outage}
  - {name: resets, type: reset, dependency: reset, during: outage}
  - {name: disconnect, type: disconnect, dependency: cut-off, during: outage}
  - {name: auth-failure, type: http_status, status: 401, dependency: locked-out, during: outage}
  # Two connections then serve six calls a second, of the twelve that come.
  - {name: pool-exhaustion, type: http_delay, delay: 330ms, dependency: starved, during: outage}
  - {name: restart, type: kill_service, service: chroma, start: 7s, duration: 1s}

expect:
  - wrong == 0
  - timeout == 0
  - error == 0
  - max(tag=starved) < 1.2s during outage
  # Each fault is felt, and the answers say that they came from the fallback.
  - degraded_rate(tag=hung) > 70% during timeouts
  - degraded_rate(tag=reset) > 70% during resets
  - degraded_rate(tag=cut-off) > 70% during disconnect
  - degraded_rate(tag=locked-out) > 70% during auth-failure
  - degraded_rate(tag=starved) > 25% during pool-exhaustion
  - degraded_rate > 50% during restart
  # The five links come back together, so each of these waits for all of them.
  - recovery < 3s after timeouts
  - recovery < 3s after resets
  - recovery < 3s after disconnect
  - recovery < 3s after auth-failure
  - recovery < 3s after pool-exhaustion
  - recovery < 3s after restart
  # By the proxies' count too, each tenant's fifth of the requests is back on Chroma.
  - amplification(dependency=hung) > 0.1 during restored
  - amplification(dependency=reset) > 0.1 during restored
  - amplification(dependency=cut-off) > 0.1 during restored
  - amplification(dependency=locked-out) > 0.1 during restored
  - amplification(dependency=starved) > 0.1 during restored
