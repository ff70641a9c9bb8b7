# With this folder installed (pip install .), the run fails: shop.py gives wrong answers.
target: {function: "shop:answer", actors: 1}
services:
  faq: {command: "{python} -m http.server --bind {host} {port}", ready: /faq.json}
dependencies:
  faq: {service: faq, env: FAQ_URL}
cases:
  - {input: "Can I return it?", expect: {$: {contains: 30 days}}}
load:
  phases: [{name: steady, rate: 20/s, duration: 2s}]
faults:
  - {type: http_login_page, dependency: faq, title: Session expired, start: 0.5s, duration: 1s}
