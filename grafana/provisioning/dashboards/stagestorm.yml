apiVersion: 1
providers:
  - name: Stagestorm
    folder: Stagestorm
    type: file
    options:
      path: /var/lib/grafana/dashboards
