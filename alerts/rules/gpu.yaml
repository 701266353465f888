# Written by `python -m alerts` from alerts/gpu.py.
groups:
- name: moescope-gpu
  rules:
  - alert: MoeGpuLost
    expr: |-
      max by (namespace, pod, instance, revision, team, gpu, uuid) (moe_gpu_up == 0)
      and on (namespace, pod, instance, revision, team) moe_model_info
    for: 1m
    keep_firing_for: 2m
    labels:
      severity: critical
    annotations:
      summary: |-
        GPU lost: GPU {{ $labels.gpu }} of {{ or $labels.pod $labels.instance }}
      description: The driver cannot reach the GPU. Drain the node.
      next_step: |-
        {{ with $labels }}{{ if .pod }}On the node (kubectl -n {{ .namespace }} get pod {{ .pod }} -o wide): dmesg | grep -i xid{{ else }}On {{ .instance }}: dmesg | grep -i xid{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeGpuLost.md
  - alert: MoeGpuUnreadable
    expr: |-
      max by (namespace, pod, instance, revision, team, gpu, uuid) (moe_gpu_info unless ignoring (name) moe_gpu_up)
      and on (namespace, pod, instance, revision, team) moe_model_info
    for: 10m
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        GPU unreadable: GPU {{ $labels.gpu }} of {{ or $labels.pod $labels.instance }}
      description: NVML hangs or fails for a GPU that it could read.
      next_step: |-
        {{ with $labels }}{{ if .pod }}On the node (kubectl -n {{ .namespace }} get pod {{ .pod }} -o wide): nvidia-smi{{ else }}On {{ .instance }}: nvidia-smi{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeGpuUnreadable.md
  - record: instance:moe_condition:active
    expr: |-
      group by (namespace, pod, instance, revision, team, model, condition) (
        moe_ranks > 0 and on (namespace, pod, instance, revision, team) moe_collector_success{collector="gpu"} == 0
        unless on (namespace, pod, instance, revision, team) moe_gpu_info
      )
    labels:
      condition: gpu_metrics_missing
  - alert: MoeGpuMetricsMissing
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="gpu_metrics_missing"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or time() - instance:moe_condition:since{condition="gpu_metrics_missing"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        No GPU metrics: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        None of the engine's GPUs can be read, so no GPU alert can fire.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="gpu_metrics_missing", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="gpu_metrics_missing", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="gpu_metrics_missing", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope doctor{{ else }}On {{ .instance }}: moescope doctor{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeGpuMetricsMissing.md
  - alert: MoeGpuXid
    expr: |-
      max by (namespace, pod, instance, revision, team, gpu, uuid) (last_over_time(moe_gpu_xid_errors_total{kind="hardware"}[15m]) > min_over_time(moe_gpu_xid_errors_total{kind="hardware"}[15m]))
      and on (namespace, pod, instance, revision, team) moe_model_info
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        XID error: GPU {{ $labels.gpu }} of {{ or $labels.pod $labels.instance }}
      description: The driver reported an error that is not the application's.
      next_step: |-
        {{ with $labels }}{{ if .pod }}On the node (kubectl -n {{ .namespace }} get pod {{ .pod }} -o wide): dmesg | grep -i xid{{ else }}On {{ .instance }}: dmesg | grep -i xid{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeGpuXid.md
  - alert: MoeGpuEcc
    expr: |-
      max by (namespace, pod, instance, revision, team, gpu, uuid) (last_over_time(moe_gpu_ecc_errors_total{kind="uncorrected"}[15m]) > min_over_time(moe_gpu_ecc_errors_total{kind="uncorrected"}[15m]))
      and on (namespace, pod, instance, revision, team) moe_model_info
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        Uncorrected ECC error: GPU {{ $labels.gpu }} of {{ or $labels.pod $labels.instance }}
      description: GPU memory lost data. Restart the engine on another GPU.
      next_step: |-
        {{ with $labels }}{{ if .pod }}On the node (kubectl -n {{ .namespace }} get pod {{ .pod }} -o wide): nvidia-smi -q -d ECC,ROW_REMAPPER{{ else }}On {{ .instance }}: nvidia-smi -q -d ECC,ROW_REMAPPER{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeGpuEcc.md
  - alert: MoeGpuThrottled
    expr: |-
      max by (namespace, pod, instance, revision, team, gpu, uuid) (avg_over_time(moe_gpu_throttled{reason!="power_cap"}[5m]) > 0.5)
      and on (namespace, pod, instance, revision, team) moe_model_info
    for: 10m
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        GPU throttled: GPU {{ $labels.gpu }} of {{ or $labels.pod $labels.instance }}
      description: Heat or the power supply holds its clocks down, and the other GPUs wait for it.
      next_step: |-
        {{ with $labels }}{{ if .pod }}On the node (kubectl -n {{ .namespace }} get pod {{ .pod }} -o wide): nvidia-smi -q -d PERFORMANCE,TEMPERATURE{{ else }}On {{ .instance }}: nvidia-smi -q -d PERFORMANCE,TEMPERATURE{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeGpuThrottled.md
  - record: instance:moe_condition:active
    expr: |-
      group by (namespace, pod, instance, revision, team, model, condition) (
        moe_ranks > 0 and on (namespace, pod, instance, revision, team)
        avg_over_time(moe_gpu_link_utilization_ratio{link=~"nvlink"}[5m])
        > on (namespace, pod, instance, revision, team) group_left () max by (namespace, pod, instance, revision, team) (moe_threshold{name="nvlink_utilization"})
      )
    labels:
      condition: nvlink_saturated
  - alert: MoeNvlinkSaturated
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="nvlink_saturated"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or time() - instance:moe_condition:since{condition="nvlink_saturated"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        NVLink saturated: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        Traffic between GPUs is near the links' limit.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="nvlink_saturated", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="nvlink_saturated", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="nvlink_saturated", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope status{{ else }}On {{ .instance }}: moescope status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeNvlinkSaturated.md
  - record: instance:moe_condition:active
    expr: |-
      group by (namespace, pod, instance, revision, team, model, condition) (
        sum by (namespace, pod, instance, revision, team, model) (rate(moe_phase_tokens_total[2m])) > 0 and on (namespace, pod, instance, revision, team) (
          avg_over_time(moe_gpu_link_utilization_ratio{link=~"pcie|c2c"}[5m]) > 0.7
          and ignoring (link) avg_over_time(moe_gpu_utilization_ratio[5m]) < 0.3
        )
      )
    labels:
      condition: pcie_stall
  - alert: MoePcieStall
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="pcie_stall"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or time() - instance:moe_condition:since{condition="pcie_stall"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        PCIe stall: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        A GPU sits idle behind a full PCIe link.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="pcie_stall", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="pcie_stall", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="pcie_stall", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope status{{ else }}On {{ .instance }}: moescope status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoePcieStall.md
  - record: instance:moe_condition:active
    expr: |-
      group by (namespace, pod, instance, revision, team, model, condition) (
        moe_ranks > 0 and on (namespace, pod, instance, revision, team)
        moe_gpu_memory_used_bytes / moe_gpu_memory_total_bytes
        > on (namespace, pod, instance, revision, team) group_left () max by (namespace, pod, instance, revision, team) (moe_threshold{name="gpu_memory"})
      )
    labels:
      condition: gpu_memory
  - alert: MoeGpuMemoryHigh
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="gpu_memory"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or time() - instance:moe_condition:since{condition="gpu_memory"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        GPU memory high: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        Little GPU memory is left.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="gpu_memory", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="gpu_memory", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="gpu_memory", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope status{{ else }}On {{ .instance }}: moescope status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeGpuMemoryHigh.md
  - record: instance:moe_decode_step_seconds:mean5m
    expr: |-
      sum by (namespace, pod, instance, revision, team, model) (rate(moe_step_duration_seconds_sum{phase="decode"}[5m]))
      / (sum by (namespace, pod, instance, revision, team, model) (rate(moe_step_duration_seconds_count{phase="decode"}[5m])) > 0)
  - record: instance:moe_decode_step_tokens:mean5m
    expr: |-
      sum by (namespace, pod, instance, revision, team, model) (rate(moe_phase_tokens_total{phase="decode"}[5m]))
      / (sum by (namespace, pod, instance, revision, team, model) (rate(moe_step_duration_seconds_count{phase="decode"}[5m])) > 0)
  - record: instance:moe_condition:active
    expr: |-
      group by (namespace, pod, instance, revision, team, model, condition) (
        (
          instance:moe_decode_step_seconds:mean5m > 2 * quantile_over_time(0.5, instance:moe_decode_step_seconds:mean5m[6h])
          and instance:moe_decode_step_tokens:mean5m < 1.25 * quantile_over_time(0.5, instance:moe_decode_step_tokens:mean5m[6h])
          or label_replace(label_replace(sum by (namespace, pod, instance, revision, team, model) (rate(moe_phase_tokens_total[2m])) == 0, "host", "$1", "instance", "(.+):[0-9]+"), "host", "$1", "pod", "(.+)")
          and on (namespace, host) label_replace(label_replace((vllm:num_requests_running > 0 or sglang:num_running_reqs > 0), "host", "$1", "instance", "(.+):[0-9]+"), "host", "$1", "pod", "(.+)")
          unless on (namespace, pod, instance, revision, team, model) moe_hook_paused == 1
        )
        and on (namespace, pod, instance, revision, team, model) (moe_hook_up == 1 and ignoring (device) moe_device_routes_total{device="1"})
        and on (namespace, pod, instance, revision, team) (
          avg_over_time(moe_gpu_utilization_ratio[5m]) > 0.9
          and avg_over_time(moe_gpu_memory_busy_ratio[5m]) < 0.15
          and avg_over_time(moe_gpu_power_watts[5m]) < 0.5 * moe_gpu_power_limit_watts
        )
      )
    labels:
      condition: all_to_all_stall
  - alert: MoeAllToAllStall
    expr: |-
      count by (namespace, model, team, revision) (group by (namespace, pod, instance, revision, team, model) (time() - instance:moe_condition:since{condition="all_to_all_stall"} >= 600))
      / on (namespace, model, team) group_left ()
      count by (namespace, model, team) (group by (namespace, pod, instance, revision, team, model) (moe_ranks > 0 or time() - instance:moe_condition:since{condition="all_to_all_stall"} >= 600))
    keep_firing_for: 2m
    labels:
      severity: warning
    annotations:
      summary: |-
        Probable all-to-all stall: {{ $value | humanizePercentage }} of the pods{{ with $labels.model }} of {{ . }}{{ end }}{{ with $labels.revision }}, in revision {{ . }}{{ end }}
      description: |-
        GPUs spin while steps are slow or have stopped.
        Pods:{{ range $i, $pod := printf `time() - instance:moe_condition:since{condition="all_to_all_stall", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ if lt $i 3 }}{{ if $i }},{{ end }} {{ or $pod.Labels.pod $pod.Labels.instance }}{{ else if eq $i 3 }} and more{{ end }}{{ end }}.{{ range printf `count by (checkpoint) (moe_model_info and on (namespace, pod, instance, revision, team, model) time() - instance:moe_condition:since{condition="all_to_all_stall", namespace=%q, model=%q, team=%q, revision=%q} >= 600)` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "checkpoint" }}{{ if .Labels.checkpoint }} Checkpoint {{ .Labels.checkpoint }}: {{ .Value }} affected.{{ end }}{{ end }}
      next_step: |-
        {{ with printf `time() - instance:moe_condition:since{condition="all_to_all_stall", namespace=%q, model=%q, team=%q, revision=%q} >= 600` $labels.namespace $labels.model $labels.team $labels.revision | query | sortByLabel "instance" }}{{ with (first .).Labels }}{{ if .pod }}kubectl -n {{ .namespace }} exec {{ .pod }} -c moescope -- moescope status{{ else }}On {{ .instance }}: moescope status{{ end }}{{ end }}{{ end }}
      runbook_url: alerts/runbooks/MoeAllToAllStall.md
