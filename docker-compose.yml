# The full stack, and the demo in it:
#   docker compose up --detach --wait
#   docker compose exec ray-head run-demo
# Only Prometheus and Grafana, for runs on this machine:
#   docker compose --profile watch up --detach --wait
# The boards are at http://127.0.0.1:3000. See docs/compose.md.
name: stagestorm

# A service with no profile would start under `--profile watch` too. One whose profile is the
# empty name starts only when none is asked for. The Compose specification does not promise that,
# so where `up` selects no service, there is `--profile stack`.
x-stack: &stack
  profiles: ["", stack]

x-often: &often
  interval: 5s
  timeout: 5s
  retries: 3
  start_period: 60s

x-ray-node: &ray-node
  <<: *stack
  build:
    context: .
    args:
      PACKAGES: ${STAGESTORM_PACKAGES:-}
  user: ${STAGESTORM_USER:-1000:1000}
  init: true
  shm_size: 256mb

# A run serves /metrics, and finds Toxiproxy and its upstreams, on loopback. These share the head's.
x-beside-the-head: &beside-the-head
  <<: *stack
  network_mode: service:ray-head
  depends_on:
    ray-head: {condition: service_started, restart: true}

x-prometheus: &prometheus
  image: prom/prometheus:v3.13.2
  healthcheck:
    <<: *often
    test: [CMD, promtool, query, instant, "http://127.0.0.1:9090", up]

x-grafana: &grafana
  image: grafana/grafana:12.4.2
  volumes:
    - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
    - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
    - ./grafana/dashboards:/var/lib/grafana/dashboards:ro
  healthcheck:
    <<: *often
    test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:3000/api/health"]

x-grafana-settings: &grafana-settings
  GF_AUTH_ANONYMOUS_ENABLED: "true"
  GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
  GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /var/lib/grafana/dashboards/overview.json
  GF_DASHBOARDS_MIN_REFRESH_INTERVAL: 1s
  GF_ANALYTICS_REPORTING_ENABLED: "false"
  GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
  GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
  GF_NEWS_NEWS_FEED_ENABLED: "false"
  GF_PLUGINS_PREINSTALL_DISABLED: "true"

services:
  ray-head:
    <<: *ray-node
    # It makes the cluster's token once, in the volume from which the workers read it.
    command:
      - sh
      - -c
      - >-
        ray get-auth-token --generate > /dev/null &&
        exec ray start --head --port=6379 --block --num-cpus=4 --object-store-memory=100000000
        --include-dashboard=false --disable-usage-stats
    environment:
      STAGESTORM_TOXIPROXY: http://127.0.0.1:8474
    volumes:
      - ray-token:/home/stagestorm/.ray
      # The short form would take a bare name for a volume, and make a missing folder as root.
      - {type: bind, source: "${STAGESTORM_PLANS:-.}", target: /plans}
    ports:
      - 127.0.0.1:9090:9090 # Prometheus
    healthcheck:
      <<: *often
      # Importing Ray every few seconds would take CPU from the run.
      test: [CMD, bash, -c, ": < /dev/tcp/127.0.0.1/6379"]

  ray-worker:
    <<: *ray-node
    command: >-
      ray start --address=ray-head:6379 --node-manager-port=6380 --block --num-cpus=4
      --object-store-memory=100000000 --disable-usage-stats
    volumes:
      - ray-token:/home/stagestorm/.ray:ro
    depends_on:
      ray-head: {condition: service_healthy, restart: true}
    healthcheck:
      <<: *often
      test: [CMD, bash, -c, ": < /dev/tcp/127.0.0.1/6380"]

  toxiproxy:
    <<: *beside-the-head
    image: ghcr.io/shopify/toxiproxy:2.11.0
    command: -host=127.0.0.1 -port=8474 -proxy-metrics
    environment:
      LOG_LEVEL: error
    healthcheck:
      <<: *often
      test: [CMD, /toxiproxy-cli, --host, "http://127.0.0.1:8474", list]

  chroma:
    <<: *beside-the-head
    image: chromadb/chroma:1.5.9
    command: run --path /data --host 127.0.0.1 --port 8000
    environment:
      ANONYMIZED_TELEMETRY: "False"
      RUST_LOG: warn
    healthcheck:
      <<: *often
      # The image has no curl.
      test:
        - CMD
        - bash
        - -c
        - >-
          exec 3<> /dev/tcp/127.0.0.1/8000 &&
          printf 'GET /api/v2/heartbeat HTTP/1.0\r\n\r\n' >&3 && grep -q heartbeat <&3

  prometheus:
    <<: [*prometheus, *beside-the-head]
    command: --config.file=/etc/stagestorm/prometheus.yml --storage.tsdb.path=/prometheus
    volumes:
      - ./grafana/prometheus:/etc/stagestorm:ro
      - prometheus:/prometheus

  grafana:
    <<: [*grafana, *stack]
    environment:
      <<: *grafana-settings
      PROMETHEUS_URL: http://ray-head:9090
    ports:
      - 127.0.0.1:3000:3000
    depends_on:
      prometheus: {condition: service_healthy}

  # A container reaches the host's loopback only on the host's network. No port is published there,
  # so each of these two binds 127.0.0.1 itself.
  watch-prometheus:
    <<: *prometheus
    profiles: [watch]
    network_mode: host
    command: >-
      --config.file=/etc/stagestorm/prometheus.yml --storage.tsdb.path=/prometheus
      --web.listen-address=127.0.0.1:9090
    volumes:
      - ./grafana/prometheus:/etc/stagestorm:ro
      - watch-prometheus:/prometheus

  watch-grafana:
    <<: *grafana
    profiles: [watch]
    network_mode: host
    environment:
      <<: *grafana-settings
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      PROMETHEUS_URL: http://127.0.0.1:9090
    depends_on:
      watch-prometheus: {condition: service_healthy}

volumes:
  prometheus:
  ray-token:
  watch-prometheus:
