# Fails a canary that moescope finds fault with. The query gives 1 if one of its pods fails, 0 if those that have been
# judged pass, and -1 while none has been judged, which counts as a failed check too. In the Canary's analysis:
#
#   metrics:
#     - name: moescope
#       templateRef: {name: moescope}
#       thresholdRange: {min: 0, max: 0}
apiVersion: flagger.app/v1beta1
kind: MetricTemplate
metadata:
  name: moescope
spec:
  provider:
    type: prometheus
    address: http://prometheus-operated.monitoring:9090
  # The names of the primary's pods have one more part, and so do not match.
  query: |
    max(instance:moe_rollout:failing{namespace="{{ namespace }}", pod=~"{{ target }}-[a-z0-9]+-[a-z0-9]+"})
    or vector(-1)
