# Fails a canary that moescope finds fault with. The query gives 1 if one of its pods fails, 0 if those that have been
# judged pass, and -1 while none has been judged, which is inconclusive. In the Rollout's canary steps:
#
#   - analysis:
#       templates: [{templateName: moescope}]
#       args:
#         - {name: namespace, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
#         - {name: revision, valueFrom: {podTemplateHashValue: Latest}}
apiVersion: argoproj.io/v1alpha1
kind: AnalysisTemplate
metadata:
  name: moescope
spec:
  args:
    - name: namespace
    - name: revision
  metrics:
    - name: moescope
      interval: 1m
      count: 10
      # Below `count`, so that a canary that is never judged pauses the rollout.
      inconclusiveLimit: 5
      successCondition: result[0] == 0
      failureCondition: result[0] == 1
      provider:
        prometheus:
          address: http://prometheus-operated.monitoring:9090
          query: |
            max(instance:moe_rollout:failing{namespace="{{args.namespace}}", revision="{{args.revision}}"})
            or vector(-1)
