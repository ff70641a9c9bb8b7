name: help-desk
services:
  desk: {command: "{python} service.py {port}", ready: /health}
target:
  http:
    service: desk
    url: /ask
    body: {question: "{input}"}
  timeout: 5s
cases:
  - input: Where is my refund?
    expect: {topic: refund, answer: {contains: 5 days}}
  - input: How long does delivery take?
    expect: {topic: delivery, answer: {not_contains: Sorry}}
load:
  base: 20/s
  phases:
    - {name: usual, rate: 1x, duration: 4s}
    - {name: busy, rate: 5x, duration: 10s}
faults:
  - {name: outage, type: disconnect, dependency: target, start: 8s, duration: 1s}
expect:
  - p95 < 1s
  - status_5xx == 0
  - recovery < 3s after outage
