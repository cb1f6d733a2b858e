apiVersion: v2
name: retryledger
description: Servers that share one PostgreSQL database, and record who may retry and what became of each operation
type: application
version: 1.0.0
kubeVersion: ">=1.29.0-0"
