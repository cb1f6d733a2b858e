{{- /* The files are links into examples/monitoring. A checkout without links would leave only their paths. */}}
{{- if .Values.metrics.rules.enabled }}
{{- $rules := .Files.Get "files/alerts.yml" | fromYaml }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "retryledger.name" . }}
  labels: {{- merge (include "retryledger.labels" . | fromYaml) (default dict .Values.metrics.rules.labels) | toYaml | nindent 4 }}
spec:
  groups: {{- required "files/alerts.yml must lead to examples/monitoring/alerts.yml" $rules.groups | toYaml | nindent 4 }}
{{- end }}
{{- if .Values.metrics.dashboard.enabled }}
{{- $dashboard := .Files.Get "files/dashboard.json" }}
{{- $_ := required "files/dashboard.json must lead to examples/monitoring/dashboard.json" (fromJson $dashboard).panels }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "retryledger.name" . }}-dashboard
  labels: {{- merge (include "retryledger.labels" . | fromYaml) (default dict .Values.metrics.dashboard.labels) | toYaml | nindent 4 }}
data:
  retryledger.json: {{ toJson $dashboard }}
{{- end }}
