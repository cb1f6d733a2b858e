{{- $annotations := dict "checksum/agreements" (toJson .Values.agreements | sha256sum) }}
{{- if .Values.metrics.annotations }}
  {{- $annotations = merge $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" "7413") }}
{{- end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "retryledger.name" . }}
  labels: {{- include "retryledger.serverLabels" . | nindent 4 }}
spec:
  replicas: {{ int .Values.replicas }}
  minReadySeconds: {{ int .Values.minReadySeconds }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "retryledger.serverLabels" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "retryledger.serverLabels" . | nindent 8 }}
        {{- merge (dict "installation" (default .Release.Name .Values.metrics.installation)) (default dict .Values.podLabels) | toYaml | nindent 8 }}
      annotations: {{- merge $annotations (default dict .Values.podAnnotations) | toYaml | nindent 8 }}
    spec:
      {{- include "retryledger.pod" . | nindent 6 }}
      # After the drain, a server gives the calls under way 20 s.
      terminationGracePeriodSeconds: {{ add .Values.drainSeconds 30 }}
      {{- with .Values.affinity }}
      affinity: {{- toYaml . | nindent 8 }}
      {{- end }}
      topologySpreadConstraints:
        {{- with .Values.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        {{- range list "kubernetes.io/hostname" "topology.kubernetes.io/zone" }}
        - topologyKey: {{ . }}
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "retryledger.serverLabels" $ | nindent 14 }}
        {{- end }}
        {{- end }}
      containers:
        - name: server
          args:
            - serve
            - --listen=:7411
            - --http=:7412
            - --metrics=:7413
            - --db-url-file=/etc/retryledger/database/url
            - --no-migrate
            - --drain={{ int .Values.drainSeconds }}s
            - --log-format={{ .Values.log.format }}
            - --log-level={{ .Values.log.level }}
            {{- if .Values.tls.disabled }}
            - --insecure
            {{- else }}
            - --tls-cert=/etc/retryledger/tls/tls.crt
            - --tls-key=/etc/retryledger/tls/tls.key
            {{- end }}
            {{- if .Values.tls.clientCA.secret }}
            - --tls-client-ca=/etc/retryledger/client-ca/ca.crt
            {{- end }}
            {{- range $name, $_ := .Values.agreements }}
            - --agreements=/etc/retryledger/agreements/{{ $name }}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 7411}
            - {name: http, containerPort: 7412}
            - {name: metrics, containerPort: 7413}
          # A probe has no client certificate, so it asks the port that has no TLS.
          startupProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 2
            failureThreshold: 60
          # A restart would not mend the database, so only readiness depends on it.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 2
          {{- include "retryledger.container" . | nindent 10 }}
            {{- if .Values.tls.secret }}
            {{- include "retryledger.mount" "tls" | nindent 12 }}
            {{- end }}
            {{- if .Values.tls.clientCA.secret }}
            {{- include "retryledger.mount" "client-ca" | nindent 12 }}
            {{- end }}
            {{- if .Values.agreements }}
            {{- include "retryledger.mount" "agreements" | nindent 12 }}
            {{- end }}
      volumes:
        {{- include "retryledger.secretVolume" (list "database" .Values.database "url") | nindent 8 }}
        {{- with .Values.tls.secret }}
        - name: tls
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
        {{- if .Values.tls.clientCA.secret }}
        {{- include "retryledger.secretVolume" (list "client-ca" .Values.tls.clientCA "ca.crt") | nindent 8 }}
        {{- end }}
        {{- if .Values.agreements }}
        - name: agreements
          configMap: {name: {{ include "retryledger.name" . }}-agreements}
        {{- end }}
        {{- with .Values.volumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
