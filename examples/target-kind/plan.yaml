# First install this folder's package: pip install ./examples/target-kind
target:
  websocket: {service: chat, url: /chat, field: question}
  actors: 1
services:
  chat:
    command: "{python} server.py {port}"
cases:
  - input: hello
    expect: {text: HELLO}
load:
  phases: [{rate: 40/s, duration: 10s}]
expect:
  - wrong == 0
  - error_rate < 1%
