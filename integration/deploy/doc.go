// Package deploy tests the Helm chart and the sidecar example. There is no cluster:
// it renders them, and runs their containers' commands on the image's own files.
package deploy
