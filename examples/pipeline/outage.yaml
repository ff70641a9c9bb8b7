target:
  pipeline: helpdesk:build
  args: {share_stage: false}
load:
  phases:
    - {name: steady, rate: 20/s, duration: 9s}
cases:
  - input: Where is my refund?
    expect: {answer.text: {contains: 5 days}}
services:
  articles: {command: "{python} -m http.server {port} --bind {host}", ready: /articles.json}
dependencies:
  articles: {service: articles, env: ARTICLES_URL}
faults:
  - {name: outage, type: disconnect, dependency: articles, start: 2s, duration: 2s}
expect:
  - recovery < 3s after outage
