# RL_RUNS=/path/to/runs GRAFANA_PASSWORD=... docker compose -f launch/monitoring/compose.yaml up -d
# Both use the host's network, because a run on one machine listens on loopback only. So do they.
name: inflight-monitoring
services:
  prometheus:
    image: prom/prometheus:v3.5.0
    network_mode: host
    restart: unless-stopped
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=90d
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
      - type: bind
        source: ${RL_RUNS:?set it to the absolute path of the folder that holds your runs}
        target: /runs
        read_only: true
      - prometheus:/prometheus
  grafana:
    image: grafana/grafana:12.1.0
    network_mode: host
    restart: unless-stopped
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?set it to a password for the user admin}
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/inflight.json
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/inflight.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/inflight.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/inflight.json:ro
      - grafana:/var/lib/grafana
volumes:
  prometheus:
  grafana:
