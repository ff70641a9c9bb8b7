rule_files:
  - rules/recording.yml
  - rules/alerts.yml

scrape_configs:
  - job_name: stagestorm
    # Faults last seconds.
    scrape_interval: 1s
    scrape_timeout: 1s
    static_configs:
      - targets: ["127.0.0.1:9464"]
