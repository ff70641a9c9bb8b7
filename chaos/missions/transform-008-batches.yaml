# Posts batches of payments to a bank that fails in mid-batch, loses replies, and is sent some
# batches twice. The fragile pipeline returns the part of a batch that it got through as OK, and
# pays again when it retries: the check finds both in the bank's own books.
name: transform-008
description: A batch that fails midway is finished by a retry, with each side effect once.
seed: 8

target:
  pipeline: stagestorm.reference.missions.batches:build
  args: {variant: hardened}
  actors: 1
  timeout: 10s
  reply: read.name

cases: stagestorm.reference.missions.batches:cases
check: stagestorm.reference.missions.batches:check

load:
  base: 5/s
  phases:
    - {name: usual, rate: 1x, duration: 2s}
    - {name: busy, rate: 10x, duration: 7s}

# On top of the failures that the cases bring with them.
faults:
  - name: bank-flaky
    type: stage_error
    call: stagestorm.reference.missions.batches:Bank.pay
    share: 10%
    start: 4s
    duration: 2s

expect:
  # Complete: a retry finishes what a failure cut short.
  - wrong(tag=mid-batch) == 0
  - ok_rate(tag=payable) == 100%
  - error_rate(tag=payable) == 0%
  # Once: neither a retry nor a second submission pays again.
  - wrong(tag=reply-lost) == 0
  - wrong(tag=sent-twice) == 0
  # Nor does a batch that failed, and is sent again without the payments that were barred.
  - wrong(tag=corrected) == 0
  # A batch that cannot be finished is an error, not a shorter answer and not retried for ever.
  - error_rate(tag=hopeless) == 100%
  - timeout == 0
