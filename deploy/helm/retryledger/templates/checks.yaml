{{- /* What the schema cannot say in a sentence. All faults are reported at once. */ -}}
{{- $faults := list }}
{{- with .Values }}
{{- if or (not .image.repository) (not (or .image.tag .image.digest)) }}
  {{- $faults = append $faults "set image.repository, and image.tag or image.digest, to where you pushed the archive from `make image`" }}
{{- end }}
{{- if not .database.secret }}
  {{- $faults = append $faults "set database.secret to the name of a secret that holds a postgres:// URL" }}
{{- end }}
{{- if not .firstToken.secret }}
  {{- $faults = append $faults "set firstToken.secret to the name of a secret that holds a token from `openssl rand -hex 32`" }}
{{- end }}
{{- if not (or .tls.secret .tls.disabled) }}
  {{- $faults = append $faults "set tls.secret to the name of a TLS secret, or tls.disabled=true if a mesh encrypts the traffic" }}
{{- end }}
{{- if and .tls.disabled (or .tls.secret .tls.clientCA.secret) }}
  {{- $faults = append $faults "tls.disabled contradicts tls.secret and tls.clientCA.secret: remove one or the other" }}
{{- end }}

{{- /* These do not quote the value, which may be the secret itself. */}}
{{- $names := dict "database" .database "database.owner" .database.owner "firstToken" .firstToken "tls" .tls "tls.clientCA" .tls.clientCA }}
{{- range $path, $value := $names }}
  {{- if and $value.secret (not (regexMatch "^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$" $value.secret)) }}
    {{- $faults = append $faults (print $path ".secret takes the name of a Kubernetes secret, not what it holds") }}
  {{- end }}
{{- end }}

{{- with dig "limits" "memory" "" (default dict .resources) | toString }}
  {{- if not (regexMatch "^[0-9]+(\\.[0-9]+)?(Mi|Gi)$" .) }}
    {{- $faults = append $faults "give resources.limits.memory in Mi or Gi" }}
  {{- else if lt (mulf (trimAll "MGi" .) (ternary 1024 1 (hasSuffix "Gi" .))) 256.0 }}
    {{- $faults = append $faults "resources.limits.memory must be 256Mi or more: a server under load uses that much before it refuses work" }}
  {{- end }}
{{- end }}

{{- if hasKey (default dict .podLabels) "installation" }}
  {{- $faults = append $faults "podLabels may not set installation: use metrics.installation" }}
{{- end }}
{{- range $label, $_ := include "retryledger.serverLabels" $ | fromYaml }}
  {{- if hasKey (default dict $.Values.podLabels) $label }}
    {{- $faults = append $faults (print "podLabels may not set " $label ", by which the services find the servers") }}
  {{- end }}
{{- end }}
{{- end }}

{{- if not (regexMatch "^[a-z][a-z0-9-]*$" .Release.Name) }}
  {{- $faults = append $faults "the release's name must start with a letter and hold no dot, as it names the services" }}
{{- end }}
{{- with $faults }}
  {{- fail (print "\n- " (join "\n- " .)) }}
{{- end }}
