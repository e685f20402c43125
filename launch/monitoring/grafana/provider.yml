apiVersion: 1
providers:
  - name: Inflight
    type: file
    options: {path: /etc/grafana/dashboards}
