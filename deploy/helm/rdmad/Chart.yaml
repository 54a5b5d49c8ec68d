apiVersion: v2
name: rdmad
description: Weight sync from trainers to inference servers, on every node
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
