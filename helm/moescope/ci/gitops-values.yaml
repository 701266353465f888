# Nothing random is rendered, and the cluster chooses user ids.
token: {existingSecret: inference-token, key: moescope}
webhook:
  existingSecret: webhook-certificate
  annotations: {cert-manager.io/inject-ca-from: monitoring/webhook-certificate}
openshift: true
namespaces: [inference]
gpu: {visibility: claim}
prometheus: {operator: true, experts: {pods: none}}
networkPolicy:
  enabled: true
  keepOtherPortsOpen: false
  from: [{podSelector: {matchLabels: {app: prometheus}}}]
demo: {enabled: true}
