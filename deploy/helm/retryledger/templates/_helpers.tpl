{{/* It leaves room for the longest suffix within 63 characters. */}}
{{- define "retryledger.name" -}}
{{- ternary .Release.Name (print .Release.Name "-retryledger") (contains "retryledger" .Release.Name) | trunc 52 | trimSuffix "-" -}}
{{- end }}

{{- define "retryledger.labels" -}}
app.kubernetes.io/name: retryledger
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The component keeps the job's pod out of the services and the budget. */}}
{{- define "retryledger.serverLabels" -}}
{{ include "retryledger.labels" . }}
app.kubernetes.io/component: server
{{- end }}

{{/* What the job's pod and a server's share. */}}
{{- define "retryledger.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext: {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- range $field := list "serviceAccountName" "priorityClassName" "nodeSelector" "tolerations" }}
{{- with get $.Values $field }}
{{ $field }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- with .Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* What all containers share. It ends in volumeMounts, to which each adds its own. */}}
{{- define "retryledger.container" -}}
{{- with .Values.image -}}
image: "{{ .repository }}{{ with .tag }}:{{ . }}{{ end }}{{ with .digest }}@{{ . }}{{ end }}"
imagePullPolicy: {{ .pullPolicy }}
{{- end }}
terminationMessagePolicy: FallbackToLogsOnError
securityContext: {{- toYaml .Values.securityContext | nindent 2 }}
resources: {{- toYaml .Values.resources | nindent 2 }}
{{- with .Values.env }}
env: {{- toYaml . | nindent 2 }}
{{- end }}
volumeMounts:
  {{- with .Values.volumeMounts }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
  {{- include "retryledger.mount" "database" | nindent 2 }}
{{- end }}

{{/* A whole folder is mounted, since Kubernetes does not renew a subPath. */}}
{{- define "retryledger.mount" -}}
- {name: {{ . }}, mountPath: /etc/retryledger/{{ . }}, readOnly: true}
{{- end }}

{{/* Takes the volume's name, a value with a secret and a key, and the file's name. */}}
{{- define "retryledger.secretVolume" -}}
- name: {{ index . 0 }}
  secret:
    secretName: {{ (index . 1).secret | quote }}
    defaultMode: 0440
    items:
      - {key: {{ (index . 1).key | quote }}, path: {{ index . 2 }}}
{{- end }}
