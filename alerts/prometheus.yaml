# Prometheus for agents on plain hosts. In Kubernetes, the chart sets up the same jobs and rules.
global:
  scrape_interval: 15s
  evaluation_interval: 30s

rule_files: [rules/*.yaml]

alerting:
  alertmanagers:
    - static_configs: [{targets: ["127.0.0.1:9093"]}]

scrape_configs:
  # The rules and dashboards look for this job's name.
  - job_name: moescope
    static_configs: &agents
      - targets: ["127.0.0.1:9663"]
  - job_name: moescope-experts
    metrics_path: /metrics/experts
    scrape_interval: 60s
    static_configs: *agents
  # vLLM, or SGLang with --enable-metrics. Spell each host as for its agent: that is how the two are matched.
  - job_name: engine
    static_configs:
      - targets: ["127.0.0.1:8000"]
