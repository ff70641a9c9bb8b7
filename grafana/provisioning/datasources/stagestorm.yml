apiVersion: 1
datasources:
  - name: Stagestorm
    uid: stagestorm-prometheus
    type: prometheus
    access: proxy
    url: ${PROMETHEUS_URL}
    jsonData:
      # The scrape interval. With Grafana's default of 15s, a fault of a few seconds blurs away.
      timeInterval: 1s
