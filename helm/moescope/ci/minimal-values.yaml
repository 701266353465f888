# A cluster that forbids webhooks and has neither the Prometheus operator nor Grafana.
webhook: {enabled: false}
prometheus: {operator: false}
dashboards: {enabled: false}
token: {generate: false}
