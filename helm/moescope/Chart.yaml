apiVersion: v2
name: moescope
description: Health monitor for Mixture-of-Experts inference, injected beside vLLM or SGLang
type: application
version: 0.2.0
appVersion: 0.2.0
# Native sidecars are on by default from 1.29.
kubeVersion: ">=1.29.0-0"
keywords: [mixture-of-experts, monitoring, prometheus, sglang, vllm]
